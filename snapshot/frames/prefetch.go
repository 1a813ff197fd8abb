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
	runs, err := s.plan(pages, fn)
	if err != nil {
		return err
	}
	return (&prefetch{space: s, fn: fn, runs: runs, missing: func(uint32) bool { return true }}).run()
}

// Lead is Prefetch just ahead of a guest that is running, and will need pages in about their order.
// It skips the pages that are no longer missing when their turn comes.
func (s *Space) Lead(pages []uint32, missing func(page uint32) bool, fn func(first uint32, data []byte) error) error {
	runs, err := s.plan(pages, fn)
	if err != nil {
		return err
	}
	runOf := make(map[uint32]int, len(pages))
	for i, run := range runs {
		for _, w := range run {
			runOf[w.page] = i
		}
	}
	p := &prefetch{space: s, fn: fn, missing: missing}
	for _, page := range pages {
		if i, stored := runOf[page]; stored && runs[i] != nil {
			p.runs, runs[i] = append(p.runs, runs[i]), nil
		}
	}
	return p.run()
}

// plan hands fn the pages that are zero, and returns the reads that fetch the others.
func (s *Space) plan(pages []uint32, fn func(first uint32, data []byte) error) ([][]want, error) {
	pages = slices.Clone(pages)
	slices.Sort(pages)
	wants := make([]want, 0, len(pages))
	var leaf *Node
	leafNumber := int64(-1)
	for _, page := range slices.Compact(pages) {
		var err error
		if int64(page) >= Pages(s.m.Size) {
			return nil, s.wrap(fmt.Errorf("page %d lies outside its %d bytes", page, s.m.Size))
		}
		if n := int64(page) / Fanout; n != leafNumber {
			if leaf, err = s.leaf(int64(page)); err != nil {
				return nil, s.wrap(err)
			}
			leafNumber = n
		}
		if ref := leaf[page%Fanout]; !ref.IsZero() {
			wants = append(wants, want{page: page, ref: ref})
		} else if err := fn(page, zeroPage[:]); err != nil {
			return nil, err
		}
	}
	slices.SortFunc(wants, func(a, b want) int {
		return cmp.Or(cmp.Compare(a.ref.Pack, b.ref.Pack), cmp.Compare(a.ref.Frame, b.ref.Frame), cmp.Compare(a.page, b.page))
	})
	if err := s.r.locate(wants); err != nil {
		return nil, s.wrap(err)
	}
	return reads(wants), nil
}

// locate fills in the offsets of sorted wants.
func (r *Reader) locate(wants []want) error {
	for len(wants) > 0 {
		first, n := wants[0].ref, 1
		for n < len(wants) && wants[n].ref.Pack == first.Pack && wants[n].ref.Frame-wants[n-1].ref.Frame <= maxIndexGap {
			n++
		}
		pack := r.packs[first.Pack-1]
		x, err := pack.offsets(first.Frame, int64(wants[n-1].ref.Frame-first.Frame)+1, nil)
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

// reads splits located wants into those that one read serves.
func reads(w []want) (runs [][]want) {
	for n := 1; len(w) > 0; w, n = w[n:], 1 {
		for n < len(w) && w[n].ref.Pack == w[0].ref.Pack && w[n].start >= w[n-1].start && w[n].end >= w[n-1].end &&
			w[n].start-w[n-1].end <= maxGap && w[n].end-w[0].start <= maxRun {
			n++
		}
		runs = append(runs, w[:n])
	}
	return runs
}

type prefetch struct {
	space   *Space
	fn      func(first uint32, data []byte) error
	missing func(page uint32) bool

	mu   sync.Mutex // guards the rest
	runs [][]want
	err  error
}

func (p *prefetch) run() error {
	var wg sync.WaitGroup
	for range min(maxWorkers, len(p.runs)) {
		wg.Go(p.work)
	}
	wg.Wait()
	return p.err
}

func (p *prefetch) nextRun() (run []want) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err == nil && len(p.runs) > 0 {
		run, p.runs = p.runs[0], p.runs[1:]
	}
	return run
}

var runBuffers = sync.Pool{New: func() any { return new([]byte) }}

func (p *prefetch) work() {
	decoded := buffers.Get().(*Buffer)
	defer buffers.Put(decoded)
	stored := runBuffers.Get().(*[]byte)
	defer runBuffers.Put(stored)
	for run := p.nextRun(); run != nil; run = p.nextRun() {
		size := int(run[len(run)-1].end - run[0].start)
		if size > len(*stored) { // It costs only what is filled.
			*stored = make([]byte, max(size, maxRun))
		}
		if err := p.load(run, (*stored)[:size], decoded); err != nil {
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
	var frame uint32 // that of pages
	var held Slots
	for i, n := 0, 0; i < len(run); i += n {
		w := run[i]
		if n = 1; !p.missing(w.page) {
			continue
		}
		if pages == nil || w.ref.Frame != frame {
			frame = w.ref.Frame
			f := Frame(stored[w.start-run[0].start : w.end-run[0].start])
			err := f.Check(pack.ID, w.ref.Frame)
			if err != nil {
				return err
			}
			if pages, err = f.Decode(decoded); err != nil {
				return err
			}
			held = f.Held()
		}
		n = neighbours(run[i:])
		if wanted := Slots(1<<n-1) << w.ref.Slot; wanted&^held != 0 {
			return pack.MissingPage(frame)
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
