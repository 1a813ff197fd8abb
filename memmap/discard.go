package memmap

import (
	"os"

	"golang.org/x/sys/unix"
)

// maxPieces bounds the mappings that discards can split RAM into, far below vm.max_map_count.
const maxPieces = 16384

// back notes that an extent has a file or the Pager behind it.
func (r *RAM) back(e Extent) {
	r.backed, r.backedSize = append(r.backed, e), r.backedSize+e.Len
}

// discard gives the host back the whole granules of a range, which then read as zeros.
func (r *RAM) discard(off, n int64) error {
	granule := int64(16 * PageSize)
	for min(r.backedSize, r.Size())/granule > maxPieces {
		granule *= 2
	}
	start, end := (off+granule-1)/granule*granule, (off+n)/granule*granule
	if start >= end {
		return nil
	}
	zero := func() error { return r.zero(start, end) }
	if r.pager != nil {
		return r.pager.replace(start/PageSize, (end-start)/PageSize, zero)
	}
	return zero()
}

func (r *RAM) zero(start, end int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	// There, MADV_DONTNEED would bring back a file's bytes, or fault into the Pager. A new mapping is zeros.
	for _, e := range r.backed {
		if from, to := max(start, e.Off), min(end, e.Off+e.Len); from < to {
			if err := r.remap(Extent{from, to - from}, -1); err != nil {
				return err
			}
		}
	}
	if err := unix.Madvise(r.mem[start:end], unix.MADV_DONTNEED); err != nil {
		return os.NewSyscallError("madvise", err)
	}
	r.changes.Zeroed.Add(start/PageSize, (end-start)/PageSize)
	return nil
}
