package memmap

import (
	"bytes"
	"errors"
	"math"
	"os"
	"path/filepath"
	"testing"
)

func newRAM(t *testing.T, size int64) *RAM {
	t.Helper()
	ram, err := New(size)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { ram.Close() })
	return ram
}

func TestNoGuestAddressLeadsOutOfRAM(t *testing.T) {
	small, large := newRAM(t, 1<<20).Physical(), newRAM(t, LowEnd+1<<20).Physical()
	for _, c := range []struct {
		mem  Physical
		addr uint64
		ok   bool
	}{
		{small, 1<<20 - 8, true}, {small, 1<<20 - 7, false}, {small, HighStart, false}, {small, math.MaxUint64 - 3, false},
		{large, LowEnd - 8, true}, {large, LowEnd - 7, false}, {large, LowEnd, false}, {large, HighStart - 1, false},
		{large, HighStart, true}, {large, HighStart + 1<<20 - 8, true}, {large, HighStart + 1<<20 - 7, false}, {large, 1 << 63, false},
	} {
		p := make([]byte, 8)
		for _, err := range []error{c.mem.Read(p, c.addr), c.mem.Write(p, c.addr), c.mem.Discard(c.addr, 8)} {
			if c.ok && err != nil || !c.ok && !errors.Is(err, ErrRange) {
				t.Errorf("8 bytes at %#x: %v", c.addr, err)
			}
		}
	}
}

func TestADiscardedPageOfAFileIsZerosAndTheFileStays(t *testing.T) {
	const size = 1 << 20
	path, content := filepath.Join(t.TempDir(), "ram"), bytes.Repeat([]byte{7}, size)
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	ram := newRAM(t, 2*size)
	if err := ram.MapFile(file, []Extent{{0, 2 * size}}); err == nil {
		t.Error("a file that is too short was mapped")
	}
	mem := ram.Physical()
	if err := errors.Join(ram.MapFile(file, []Extent{{0, size}}), mem.Write([]byte{1, 2}, PageSize-1), mem.Discard(60<<10, 80<<10)); err != nil {
		t.Fatal(err)
	}
	want, got := bytes.Clone(content), make([]byte, size)
	copy(want[PageSize-1:], []byte{1, 2})
	clear(want[64<<10 : 128<<10])
	if _, err := ram.ReadAt(got, 0); err != nil || !bytes.Equal(got, want) {
		t.Errorf("RAM is wrong: %v", err)
	}
	if got, _ := os.ReadFile(path); !bytes.Equal(got, content) {
		t.Error("the file changed")
	}
	if c := ram.Changes(); c.Written.Count() != 2 || c.Zeroed.Count() != 16 || !c.Zeroed.Has(16) || ram.Changes().Written.Count() != 0 {
		t.Errorf("%d pages were written and %d zeroed, want 2 and 16, once", c.Written.Count(), c.Zeroed.Count())
	}
}

func TestALargeGuestGivesBackSmallBlocks(t *testing.T) {
	mem, got := newRAM(t, 128<<30).Physical(), []byte{1}
	if err := errors.Join(mem.Write(got, 100<<30), mem.Discard(100<<30, 64<<10), mem.Read(got, 100<<30)); err != nil || got[0] != 0 {
		t.Errorf("the block holds %d: %v", got[0], err)
	}
}
