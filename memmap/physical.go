package memmap

import "fmt"

// Physical is RAM at the guest's addresses. Every access is checked, so any value may come from the guest.
type Physical struct{ ram *RAM }

// Physical returns the guest's view of r.
func (r *RAM) Physical() Physical { return Physical{r} }

// offset translates a range, which must lie in one region.
func (m Physical) offset(addr, n uint64) (int64, error) {
	size := uint64(m.ram.Size())
	start, length, base := uint64(0), min(size, LowEnd), uint64(0)
	if addr >= HighStart && size > LowEnd {
		start, length, base = HighStart, size-LowEnd, LowEnd
	}
	if n > length || addr-start > length-n {
		return 0, fmt.Errorf("%d bytes at %#x: %w", n, addr, ErrRange)
	}
	return int64(base + addr - start), nil
}

// Read fills p from addr.
func (m Physical) Read(p []byte, addr uint64) error {
	off, err := m.offset(addr, uint64(len(p)))
	if err == nil {
		_, err = m.ram.ReadAt(p, off)
	}
	return err
}

// Write copies p to addr.
func (m Physical) Write(p []byte, addr uint64) error {
	off, err := m.offset(addr, uint64(len(p)))
	if err == nil {
		_, err = m.ram.WriteAt(p, off)
	}
	return err
}

// Discard frees the host memory behind a range that the guest no longer uses.
// It works in units of 64 KiB or more, and leaves the ragged ends as they are.
func (m Physical) Discard(addr, n uint64) error {
	off, err := m.offset(addr, n)
	if err != nil {
		return err
	}
	return m.ram.discard(off, int64(n))
}

// Load16 reads an aligned word in one access, so that a guest's concurrent store is not torn.
func (m Physical) Load16(addr uint64) (uint16, error) {
	word, _, err := m.word(addr)
	if err != nil {
		return 0, err
	}
	return load16(word), nil
}

// Store16 writes an aligned word in one access, and is a full memory barrier.
func (m Physical) Store16(addr uint64, value uint16) error {
	word, off, err := m.word(addr)
	if err != nil {
		return err
	}
	store16(word, value)
	m.ram.changes.Written.Add(off/PageSize, 1) // a locked instruction: this is the barrier
	return nil
}

func (m Physical) word(addr uint64) ([]byte, int64, error) {
	if addr%2 != 0 {
		return nil, 0, fmt.Errorf("word at %#x is unaligned", addr)
	}
	off, err := m.offset(addr, 2)
	if err != nil {
		return nil, 0, err
	}
	word, err := m.ram.resident(off, 2)
	return word, off, err
}
