package serial

import (
	"bytes"
	"io"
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

// Each pair of bytes is an access: its kind and register, then its value.
func FuzzARestoreChangesNoAnswer(f *testing.F) {
	f.Add([]byte{8 | regModemCtl, modemLoop, 8 | regData, 'a', 8 | regIntEnable, 3, regIntID, 0, regData, 0, regModemStat, 0})
	f.Add([]byte{8 | regLineCtl, lineDivisor, 8 | regIntEnable, 9, regIntEnable, 0})
	f.Fuzz(func(t *testing.T, accesses []byte) {
		steady, restored := New(State{}, io.Discard, func() {}), New(State{}, io.Discard, func() {})
		for ; len(accesses) >= 2; accesses = accesses[2:] {
			restored = New(restored.State(), io.Discard, func() {})
			if reg := uint64(accesses[0] % Ports); accesses[0]&8 != 0 {
				steady.Out(reg, accesses[1])
				restored.Out(reg, accesses[1])
			} else if want, got := steady.In(reg), restored.In(reg); got != want {
				t.Fatalf("register %d is %#x, want %#x", reg, got, want)
			}
		}
		if n := len(steady.State().Input); n > 16 {
			t.Errorf("the guest looped %d bytes back to itself", n)
		}
	})
}
