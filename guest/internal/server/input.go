package server

import (
	"io"
	"slices"
	"sync"

	"github.com/torpor/torpor/internal/wire"
)

// maxWriters is how many writers' offsets an input remembers.
const maxWriters = 64

// An input is a process's standard input. It takes each byte once, however
// often a broken connection makes the host send it.
type input struct {
	// mu is held while a write waits for the process, so a resent piece waits
	// behind its first copy and then finds itself taken.
	mu      sync.Mutex
	w       io.WriteCloser // guarded by mu; nil once closed
	writers []writer       // guarded by mu; the most recent is last
}

type writer struct{ token, offset uint64 }

// write reports whether the input is closed.
func (in *input) write(piece *wire.Input) (closed bool, err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.w == nil {
		return true, nil
	}
	var taken uint64
	i := slices.IndexFunc(in.writers, func(w writer) bool { return w.token == piece.Writer })
	if i >= 0 {
		taken = in.writers[i].offset
	}
	if piece.Offset > taken {
		return false, wire.Errorf(wire.ErrFailed, "the process has had %d bytes of input, not %d: was its sandbox rolled back?", taken, piece.Offset)
	}
	if i >= 0 || len(in.writers) == maxWriters {
		in.writers = slices.Delete(in.writers, max(i, 0), max(i, 0)+1)
	}
	fresh := piece.Data[min(taken-piece.Offset, uint64(len(piece.Data))):]
	in.writers = append(in.writers, writer{piece.Writer, taken + uint64(len(fresh))})

	var refused error
	if len(fresh) > 0 {
		_, refused = in.w.Write(fresh)
	}
	if refused != nil || piece.EOF {
		in.w.Close()
		in.w = nil
	}
	return in.w == nil, nil
}
