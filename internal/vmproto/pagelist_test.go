package vmproto

import (
	"bytes"
	"math"
	"slices"
	"testing"
)

func TestAPageListKeepsItsOrder(t *testing.T) {
	sent, got := Ready{Faulted: PageList{7, 0, math.MaxUint32, 7}}, Ready{}
	var link bytes.Buffer
	if err := Send(&link, sent); err != nil {
		t.Fatal(err)
	}
	if err := Receive(&link, &got); err != nil || !slices.Equal(got.Faulted, sent.Faulted) {
		t.Errorf("got %v: %v", got.Faulted, err)
	}
	if got.Faulted.UnmarshalText([]byte("AAA=")) == nil {
		t.Error("half a number was taken")
	}
}
