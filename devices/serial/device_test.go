package serial

import (
	"bytes"
	"testing"
)

func TestAPendingInterruptAndInputSurviveARestore(t *testing.T) {
	var out bytes.Buffer
	interrupts := 0
	d := New(State{}, &out, func() { interrupts++ })
	d.Out(regLineCtl, lineDivisor)
	d.Out(regData, 1) // the divisor, and no output
	d.Out(regLineCtl, 3)
	d.Out(regData, 'a')
	if err := d.Send([]byte("b")); err != nil || interrupts != 0 || out.String() != "a" {
		t.Fatalf("%v, %d interrupts while disabled, output %q", err, interrupts, out.String())
	}
	d.Out(regIntEnable, enableReceive|enableEmpty)

	interrupts = 0
	d = New(d.State(), &out, func() { interrupts++ })
	d.Resume()
	got := []byte{d.In(regIntID), d.In(regLineStat), d.In(regData), d.In(regIntID), d.In(regIntID), d.In(regLineStat)}
	want := []byte{idFIFO | idReceive, statIdle | statReady, 'b', idFIFO | idEmpty, idFIFO | idNone, statIdle}
	if interrupts != 1 || !bytes.Equal(got, want) {
		t.Errorf("%d interrupts and registers %x, want 1 and %x", interrupts, got, want)
	}
	if d.Send(make([]byte, maxInput+1)) == nil {
		t.Error("input is not bounded")
	}
}
