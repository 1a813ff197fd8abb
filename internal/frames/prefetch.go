package frames

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
)

const (
	// maxWorkers bounds the reads in flight, and so Prefetch's memory.
	maxWorkers = 4
	maxRun     = 1 << 20
	// maxGap is how much unwanted data is cheaper to read than to skip.
	maxGap = 64 << 10
	// maxIndexGap is the same for index entries.
	maxIndexGap = maxGap / offsetSize
)

var zeroPage [PageSize]byte

// A want is a page to load, and where its frame lies in its pack.
type want struct {
	page       uint32
	ref        Ref
	start, end int64
}

// Prefetch loads pages with few large reads in the order in which they are
// stored, decompresses them in parallel, and hands them to fn in runs, zero
// pages too. Calls of fn overlap. It must neither change data nor keep it.
func (s *Space) Prefetch(pages []uint32, fn func(first uint32, data []byte) error) error {
	pages = slices.Clone(pages)
	slices.Sort(pages)
	wants := make([]want, 0, len(pages))
	var leaf *Node
	leafNumber := int64(-1)
	for _, page := range slices.Compact(pages) {
		var err error
		if int64(page) >= Pages(s.m.Size) {
			return s.wrap(fmt.Errorf("page %d lies outside its %d bytes", page, s.m.Size))
		}
		if n := int64(page) / Fanout; n != leafNumber {
			if leaf, err = s.leaf(int64(page)); err != nil {
				return s.wrap(err)
			}
			leafNumber = n
		}
		if ref := leaf[page%Fanout]; !ref.IsZero() {
			wants = append(wants, want{page: page, ref: ref})
		} else if err := fn(page, zeroPage[:]); err != nil {
			return err
		}
	}
	slices.SortFunc(wants, func(a, b want) int {
		return cmp.Or(cmp.Compare(a.ref.Pack, b.ref.Pack), cmp.Compare(a.ref.Frame, b.ref.Frame), cmp.Compare(a.page, b.page))
	})
	if err := s.r.locate(wants); err != nil {
		return s.wrap(err)
	}
	p := prefetch{space: s, fn: fn, wants: wants}
	var wg sync.WaitGroup
	for range min(maxWorkers, len(wants)) {
		wg.Go(p.work)
	}
	wg.Wait()
	return p.err
}

// locate fills in the offsets of sorted wants.
func (r *Reader) locate(wants []want) error {
	for len(wants) > 0 {
		first, n := wants[0].ref, 1
		for n < len(wants) && wants[n].ref.Pack == first.Pack && wants[n].ref.Frame-wants[n-1].ref.Frame <= maxIndexGap {
			n++
		}
		pack := r.packs[first.Pack-1]
		x, err := pack.offsets(first.Frame, int64(wants[n-1].ref.Frame-first.Frame)+1)
		if err != nil {
			return err
		}
		for i := range wants[:n] {
			w := &wants[i]
			at := w.ref.Frame - first.Frame
			if w.start, w.end = x[at], x[at+1]; w.start == w.end {
				return pack.Missing(w.ref.Frame)
			}
		}
		wants = wants[n:]
	}
	return nil
}

type prefetch struct {
	space *Space
	fn    func(first uint32, data []byte) error

	mu    sync.Mutex // guards the rest
	wants []want
	err   error
}

// nextRun takes the wants that one read serves.
func (p *prefetch) nextRun() []want {
	p.mu.Lock()
	defer p.mu.Unlock()
	w := p.wants
	if p.err != nil || len(w) == 0 {
		return nil
	}
	n := 1
	for n < len(w) && w[n].ref.Pack == w[0].ref.Pack && w[n].start >= w[n-1].start && w[n].end >= w[n-1].end &&
		w[n].start-w[n-1].end <= maxGap && w[n].end-w[0].start <= maxRun {
		n++
	}
	p.wants = w[n:]
	return w[:n]
}

func (p *prefetch) work() {
	decoded := buffers.Get().(*Buffer)
	defer buffers.Put(decoded)
	var stored []byte
	for run := p.nextRun(); run != nil; run = p.nextRun() {
		size := int(run[len(run)-1].end - run[0].start)
		stored = slices.Grow(stored[:0], size)[:size]
		if err := p.load(run, stored, decoded); err != nil {
			p.fail(p.space.wrap(err))
		}
	}
}

func (p *prefetch) load(run []want, stored []byte, decoded *Buffer) error {
	pack := p.space.r.packs[run[0].ref.Pack-1]
	if _, err := pack.ReadAt(stored, run[0].start); err != nil {
		return err
	}
	var pages []byte
	for i, n := 0, 0; i < len(run); i += n {
		w := run[i]
		if i == 0 || w.ref.Frame != run[i-1].ref.Frame {
			f := Frame(stored[w.start-run[0].start : w.end-run[0].start])
			err := f.Check(pack.ID, w.ref.Frame)
			if err != nil {
				return err
			}
			if pages, err = f.Decode(decoded); err != nil {
				return err
			}
		}
		n = neighbours(run[i:])
		if _, err := pageOf(pages, run[i+n-1].ref.Slot); err != nil {
			return err
		}
		if err := p.fn(w.page, pages[int(w.ref.Slot)*PageSize:][:n*PageSize]); err != nil {
			p.fail(err)
			break
		}
	}
	return nil
}

// neighbours counts the first wants that follow one another both in the space and in one frame.
func neighbours(w []want) int {
	n := 1
	for n < len(w) && w[n].page == w[n-1].page+1 && w[n].ref.Frame == w[0].ref.Frame && int(w[n].ref.Slot) == int(w[0].ref.Slot)+n {
		n++
	}
	return n
}

func (p *prefetch) fail(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.err = cmp.Or(p.err, err)
}
