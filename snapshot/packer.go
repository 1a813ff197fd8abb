package snapshot

import (
	"bytes"
	"runtime"
	"sync"

	"github.com/torpor/torpor/snapshot/frames"
)

const (
	// pipelineDepth is how many frames may be in compression at once, if there are the CPUs for it.
	pipelineDepth = 32
	framesPerCPU  = 4
	// readBackFrames is how many written frames stay decoded for comparison.
	readBackFrames = 16
)

// A packer gathers pages into frames, compresses them in parallel, and adds
// them to a pack in order.
type packer struct {
	out *packFile
	// Frames from out.index.Len() up to next are in compression, and frame
	// next is being filled. Frame n uses ring[n%pipelineDepth].
	ring [pipelineDepth]*job
	next uint32

	readBack [readBackFrames]*decodedFrame
}

type job struct {
	raw        frames.Frame // room for the header, then pages
	compressed frames.Frame
	sealed     chan frames.Frame
}

type decodedFrame struct {
	ordinal         uint32
	pages           []byte
	stored, decoded frames.Buffer
}

var jobs = sync.Pool{New: func() any {
	return &job{
		raw:        make(frames.Frame, 0, frames.MaxFrameSize),
		compressed: make(frames.Frame, frames.FrameHeaderSize),
		sealed:     make(chan frames.Frame, 1),
	}
}}

func (j *job) pages() []byte { return j.raw[frames.FrameHeaderSize:] }

func (j *job) seal(pack frames.ID, ordinal uint32) {
	var worthwhile bool
	j.compressed, worthwhile = frames.Compress(j.compressed[:frames.FrameHeaderSize], j.pages())
	f, kind := j.compressed, frames.KindZstd
	if !worthwhile {
		f, kind = j.raw, frames.KindRaw
	}
	f.Seal(pack, ordinal, kind, len(j.pages())/PageSize)
	j.sealed <- f
}

// addPage returns where page will lie.
func (p *packer) addPage(page []byte) (ordinal uint32, slot uint8, err error) {
	j := p.ring[p.next%pipelineDepth]
	if j == nil {
		j = jobs.Get().(*job)
		j.raw = j.raw[:frames.FrameHeaderSize]
		p.ring[p.next%pipelineDepth] = j
	}
	ordinal, slot = p.next, uint8(len(j.pages())/PageSize)
	j.raw = append(j.raw, page...)
	if slot == frames.FramePages-1 {
		err = p.endFrame()
	}
	return ordinal, slot, err
}

// endFrame sends off the frame that is being filled, if there is one.
func (p *packer) endFrame() error {
	j := p.ring[p.next%pipelineDepth]
	if j == nil {
		return nil
	}
	go j.seal(p.out.id, p.next)
	p.next++
	return p.drain(uint32(min(framesPerCPU*runtime.NumCPU(), pipelineDepth) - 1))
}

// drain writes frames until no more than keep are in compression.
func (p *packer) drain(keep uint32) error {
	for n := p.out.index.Len(); p.next-n > keep; n++ {
		j := p.ring[n%pipelineDepth]
		if err := p.out.add(n, <-j.sealed); err != nil {
			return err
		}
		p.ring[n%pipelineDepth] = nil
		jobs.Put(j)
	}
	return nil
}

// addNode stores a map node. f has room for the header, and then the node.
func (p *packer) addNode(f frames.Frame) (ordinal uint32, err error) {
	if err := p.endFrame(); err != nil {
		return 0, err
	}
	if err := p.drain(0); err != nil {
		return 0, err
	}
	ordinal = p.next
	p.next++
	f.Seal(p.out.id, ordinal, frames.KindNode, 0)
	return ordinal, p.out.add(ordinal, f)
}

// holds reports whether the page that was added at ref equals page.
func (p *packer) holds(ref frames.Ref, page []byte) (bool, error) {
	pages, err := p.pagesOf(ref.Frame)
	if err != nil {
		return false, err
	}
	return bytes.Equal(pages[int(ref.Slot)*PageSize:][:PageSize], page), nil
}

func (p *packer) pagesOf(ordinal uint32) ([]byte, error) {
	if ordinal >= p.out.index.Len() {
		return p.ring[ordinal%pipelineDepth].pages(), nil
	}
	d := p.readBack[ordinal%readBackFrames]
	if d == nil {
		d = new(decodedFrame)
		p.readBack[ordinal%readBackFrames] = d
	} else if d.ordinal == ordinal && d.pages != nil {
		return d.pages, nil
	}
	d.ordinal, d.pages = ordinal, nil
	f, err := p.out.frame(ordinal, &d.stored)
	if err != nil {
		return nil, err
	}
	d.pages, err = f.Decode(&d.decoded)
	return d.pages, err
}
