package host

import (
	"fmt"
	"io"
	"math"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/vm/proto"
	"github.com/torpor/torpor/memmap"
	"github.com/torpor/torpor/memmap/bitmap"
)

const (
	pageSize      = memmap.PageSize
	pagesPerWrite = proto.MaxWrite / pageSize
	// maxStagedDisk bounds, in pages, what is copied aside of a disk, which can be far larger than the
	// host's memory. Past it, a guest that writes faster than the sink takes is paused for longer.
	maxStagedDisk = 65536
	// populateFrom is the number of pages for which one system call costs less than their faults.
	populateFrom = 4
)

// space is RAM or a disk, with the changes that no committed snapshot holds yet.
type space struct {
	name   string
	source interface {
		io.ReaderAt
		Size() int64
	}
	changes func(into bitmap.Changes) error
	// intact, if set, returns an error if what has been read from source may be wrong.
	intact func() error
	// maxStaged is how many pages one capture may copy aside.
	maxStaged int64
	// unsaved is all that captures have taken from changes since the last commit.
	unsaved bitmap.Changes
}

func (s *space) pages() int64 { return s.source.Size() / pageSize }

func (s *space) committed() { s.unsaved = bitmap.Changes{} }

// spaceCopy is a space during one capture. A page's newest content is in exactly one place:
// staged, zero, or already sent.
type spaceCopy struct {
	*space
	sink   proto.Sink
	next   bitmap.Changes // for the next round; empty after each
	stage  []byte         // sparse, at the space's own offsets
	staged bitmap.Set
	zero   bitmap.Set
	read   int64 // pages
	aside  int64 // those of them that went to the stage
}

func (s *space) begin(sink proto.Sink) *spaceCopy {
	if s.unsaved.Written == nil {
		s.unsaved = bitmap.NewChanges(s.pages())
	}
	c := &spaceCopy{space: s, sink: sink, next: bitmap.NewChanges(s.pages()), staged: bitmap.New(s.pages()), zero: bitmap.New(s.pages())}
	c.next.Merge(s.unsaved)
	return c
}

func (c *spaceCopy) round(stream func(pages int64) bool) (int64, error) {
	written, zeroed := c.next.Written, c.next.Zeroed
	defer clear(written)
	defer clear(zeroed)
	err := c.changes(c.next)
	c.unsaved.Merge(c.next)
	if err != nil {
		return 0, err
	}
	c.staged.Subtract(zeroed)
	c.zero.Merge(zeroed)
	c.zero.Subtract(written)
	n := written.Count()
	c.read += n
	if n == 0 {
		return 0, nil
	}
	if stream(n) || c.aside+n > c.maxStaged {
		c.staged.Subtract(written)
		return n, c.send(written)
	}
	err = c.copyAside(written) // It looks at what was staged before this round.
	c.staged.Merge(written)
	c.aside += n
	return n, err
}

func (c *spaceCopy) send(pages bitmap.Set) error {
	buffer := make([]byte, proto.MaxWrite)
	for first, n := range pages.Runs(pagesPerWrite) {
		if err := c.readPages(buffer[:n*pageSize], first); err != nil {
			return err
		}
		if err := c.sink.WriteAt(c.name, buffer[:n*pageSize], first*pageSize); err != nil {
			return err
		}
	}
	return nil
}

func (c *spaceCopy) copyAside(pages bitmap.Set) (err error) {
	if c.stage == nil {
		const flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE
		if c.stage, err = unix.Mmap(-1, 0, int(c.source.Size()), unix.PROT_READ|unix.PROT_WRITE, flags); err != nil {
			return fmt.Errorf("map room to copy the %s: %w", c.name, err)
		}
	}
	for first, n := range pages.Runs(pagesPerWrite) {
		room := c.stage[first*pageSize:][:n*pageSize]
		if n >= populateFrom && !c.staged.Any(first, n) {
			_ = unix.Madvise(room, unix.MADV_POPULATE_WRITE) // Before Linux 5.14, each page faults instead.
		}
		if err := c.readPages(room, first); err != nil {
			return err
		}
	}
	return nil
}

func (c *spaceCopy) readPages(p []byte, first int64) error {
	if n, err := c.source.ReadAt(p, first*pageSize); n < len(p) {
		return fmt.Errorf("read the %s: %w", c.name, err)
	}
	return nil
}

// flush sends what the rounds kept back, once they have read all that they will.
func (c *spaceCopy) flush() error {
	if c.intact != nil {
		if err := c.intact(); err != nil {
			return err
		}
	}
	for first, n := range c.zero.Runs(math.MaxInt64) {
		if err := c.sink.Zero(c.name, first*pageSize, n*pageSize); err != nil {
			return err
		}
	}
	for first, n := range c.staged.Runs(pagesPerWrite) {
		if err := c.sink.WriteAt(c.name, c.stage[first*pageSize:][:n*pageSize], first*pageSize); err != nil {
			return err
		}
	}
	return nil
}

func (c *spaceCopy) close() error {
	if c.stage == nil {
		return nil
	}
	return unix.Munmap(c.stage)
}
