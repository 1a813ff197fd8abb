package snapshot

import (
	"fmt"

	"github.com/torpor/torpor/snapshot/frames"
)

const (
	// writeBatch is how much a packFile gathers for one write.
	writeBatch = 1 << 20
	// Only the first keptCached bytes of a pack stay in the page cache. The rest would push out the pages of
	// other sandboxes, and would take fresh memory, which is slow to get. They leave it dropLag behind the writer.
	keptCached = 128 << 20
	dropLag    = 32 << 20
)

// A packFile lays sealed frames out in a new pack.
type packFile struct {
	*draft
	id      frames.ID
	index   frames.Index
	dropped frames.Dropped
	pending []byte // the last frames, not written yet

	// One batch is written while the next is gathered. writing has its outcome, and is nil if there is none.
	batch   []byte
	writing chan error
}

func (s *Store) newPackFile(id frames.ID) (*packFile, error) {
	d, err := s.newDraft()
	if err != nil {
		return nil, err
	}
	d.file = &syncingFile{file: d.file}
	return packFileIn(d, id), nil
}

func packFileIn(d *draft, id frames.ID) *packFile {
	return &packFile{draft: d, id: id, index: frames.Index{frames.PackHeaderSize}, dropped: frames.Dropped{}}
}

// add appends the frame with that ordinal. Those that it skips are absent.
func (p *packFile) add(ordinal uint32, f frames.Frame) error {
	if ordinal >= frames.MaxFrames {
		return fmt.Errorf("more than %d frames in one commit", frames.MaxFrames)
	}
	p.index = p.index.Append(ordinal, int64(len(f)))
	if slots := f.Dropped(); slots != 0 {
		p.dropped[ordinal] = slots
	}
	if p.pending == nil { // it costs only what is filled, and growing it would copy that again and again
		p.pending = make([]byte, 0, writeBatch+frames.MaxFrameSize)
	}
	if p.pending = append(p.pending, f...); len(p.pending) < writeBatch {
		return nil
	}
	return p.flush()
}

// flush starts to write the pending frames. A failure is reported by the next step.
func (p *packFile) flush() error {
	if err := p.await(); err != nil {
		return err
	}
	batch, off, done := p.pending, p.index.End()-int64(len(p.pending)), make(chan error, 1)
	p.pending, p.batch, p.writing = p.batch[:0], batch, done
	go func() {
		_, err := p.WriteAt(batch, off)
		if old := off - dropLag; err == nil && old >= keptCached {
			err = dropFromPageCache(p.file, old, int64(len(batch)))
		}
		done <- err
	}()
	return nil
}

// await returns once all but the pending frames are in the file.
func (p *packFile) await() (err error) {
	if p.writing != nil {
		err, p.writing = <-p.writing, nil
	}
	return err
}

func (p *packFile) close() {
	p.await()
	p.draft.close()
}

// frame reads a frame that was added back into buf.
func (p *packFile) frame(ordinal uint32, buf *frames.Buffer) (frames.Frame, error) {
	off, f := p.index[ordinal], frames.Frame(buf[:p.index.Size(ordinal)])
	if written := p.index.End() - int64(len(p.pending)); off >= written {
		copy(f, p.pending[off-written:])
		return f, nil
	}
	if err := p.await(); err != nil {
		return nil, err
	}
	if _, err := p.ReadAt(f, off); err != nil {
		return nil, err
	}
	return f, f.Check(p.id, ordinal)
}

// finish completes the pack, and returns its size.
func (p *packFile) finish() (int64, error) {
	if err := p.await(); err != nil {
		return 0, err
	}
	off := p.index.End() - int64(len(p.pending))
	tail := append(p.pending, p.index.Encode(p.dropped)...)
	p.pending = nil
	if _, err := p.WriteAt(tail, off); err != nil {
		return 0, err
	}
	_, err := p.WriteAt(p.index.Header(p.id), 0)
	return off + int64(len(tail)), err
}
