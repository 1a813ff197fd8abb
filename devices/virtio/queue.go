package virtio

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
)

// MaxQueueSize is the most descriptors in a queue, and in a chain.
const MaxQueueSize = 256

// The layout of a split virtqueue (section 2.7).
const (
	descSize     = 16
	descNext     = 1
	descWrite    = 2
	descIndirect = 4

	ringIndex   = 2
	ringEntries = 4
	usedSize    = 8
	noInterrupt = 1
)

// Queue is a split virtqueue. Its methods may be called only from a device's Process.
type Queue struct {
	state    QueueState
	mem      Memory
	features uint64
	// signalled is the used index as of the last decision about an interrupt.
	signalled uint16
	// budget is how many more chains this call of Process may take, so that a guest
	// which refills a queue without end cannot hold off a pause.
	budget int
	again  bool // the budget ran out
	sent   int  // by the guest, in bytes, to this call of Process
	// scratch holds one entry of a ring. On the stack it would escape through Memory, and be allocated each time.
	scratch [descSize]byte
}

// Ready reports whether the driver has set the queue up.
func (q *Queue) Ready() bool { return q.state.Ready }

// Negotiated reports whether the driver has accepted all of these features.
func (q *Queue) Negotiated(features uint64) bool { return q.features&features == features }

// Pop returns the next chain, or nil if there is none for now. Process will be called again when there is.
func (q *Queue) Pop() (*Chain, error) {
	s := &q.state
	if !s.Ready {
		return nil, nil
	}
	if q.budget == 0 {
		q.again = true
		return nil, nil
	}
	if pending, err := q.pending(); err != nil || pending == 0 {
		if pending, err := q.Watch(); err != nil || pending == 0 {
			return nil, err
		}
	}
	head, err := q.mem.Load16(s.Avail + ringEntries + 2*uint64(s.NextAvail%s.Size))
	if err != nil {
		return nil, err
	}
	s.NextAvail++
	q.budget--
	return q.walk(head)
}

// PopRoom is Pop for as many chains as have room for n bytes together, and at least one. It does not wait
// for more than half a queue of buffers, which a driver may never provide: it returns those, with less room.
func (q *Queue) PopRoom(n int) (chains []*Chain, err error) {
	budget := q.budget
	for buffers := 0; len(chains) == 0 || n > 0 && buffers < int(q.state.Size)/2; {
		q.budget = budget // It is charged at the end, so that it never runs out among the chains.
		chain, err := q.Pop()
		if chain == nil {
			q.state.NextAvail -= uint16(len(chains))
			return nil, err
		}
		chains, n, buffers = append(chains, chain), n-chain.Writable(), buffers+max(1, len(chain.In)+len(chain.Out))
	}
	q.budget = max(0, budget-len(chains))
	return chains, nil
}

// Unpop puts back the chain that Pop just returned, for a device that found it had no use for it.
func (q *Queue) Unpop() {
	q.state.NextAvail--
	q.budget++
}

// Watch returns the number of available chains, and has Process called when the driver adds another.
func (q *Queue) Watch() (int, error) {
	s := &q.state
	if !s.Ready {
		return 0, nil
	}
	pending, err := q.pending()
	if err == nil && q.Negotiated(featureEventIdx) {
		// Ask for a notification, then look again: the driver may have added one in between.
		if err = q.mem.Store16(s.Used+ringEntries+usedSize*uint64(s.Size), s.NextAvail+pending); err == nil {
			pending, err = q.pending()
		}
	}
	return int(pending), err
}

func (q *Queue) pending() (uint16, error) {
	index, err := q.mem.Load16(q.state.Avail + ringIndex)
	n := index - q.state.NextAvail
	if err == nil && n > q.state.Size {
		err = fmt.Errorf("%d chains are available in a queue of %d", n, q.state.Size)
	}
	return n, err
}

// walk copies a chain's descriptors, so that the guest cannot change them once they are checked.
func (q *Queue) walk(head uint16) (*Chain, error) {
	chain := &Chain{Head: head, mem: q.mem}
	table, count, indirect := q.state.Desc, uint32(q.state.Size), false
	var bytes uint64
	desc := &q.scratch
	for index, steps := head, 0; ; steps++ {
		if uint32(index) >= count || steps > MaxQueueSize {
			return nil, errors.New("descriptor chain loops or leaves its table")
		}
		if err := q.mem.Read(desc[:], table+descSize*uint64(index)); err != nil {
			return nil, err
		}
		le := binary.LittleEndian
		segment, flags := Segment{le.Uint64(desc[:]), le.Uint32(desc[8:])}, le.Uint16(desc[12:])
		if flags&descIndirect != 0 {
			if indirect || flags&descNext != 0 || segment.Len%descSize != 0 {
				return nil, errors.New("malformed indirect descriptor")
			}
			table, count, indirect, index = segment.Addr, segment.Len/descSize, true, 0
			continue
		}
		switch bytes += uint64(segment.Len); {
		case bytes > math.MaxUint32:
			return nil, errors.New("descriptor chain is longer than 4 GiB")
		case segment.Len == 0:
		case flags&descWrite != 0:
			chain.Out = append(chain.Out, segment)
		case len(chain.Out) > 0:
			return nil, errors.New("readable descriptor follows a writable one")
		default:
			chain.In, q.sent = append(chain.In, segment), q.sent+int(segment.Len)
		}
		if flags&descNext == 0 {
			return chain, nil
		}
		index = le.Uint16(desc[14:])
	}
}

// Adopt makes a chain that was saved in a snapshot usable again.
func (q *Queue) Adopt(c *Chain) { c.mem = q.mem }

// Push returns chains to the driver, all in one step. The transport interrupts it when Process returns.
func (q *Queue) Push(chains ...*Chain) error {
	s := &q.state
	if !s.Ready {
		return errors.New("queue was disabled with a request in flight")
	}
	for _, c := range chains {
		binary.LittleEndian.PutUint32(q.scratch[:], uint32(c.Head))
		binary.LittleEndian.PutUint32(q.scratch[4:], c.Written)
		if err := q.mem.Write(q.scratch[:usedSize], s.Used+ringEntries+usedSize*uint64(s.NextUsed%s.Size)); err != nil {
			return err
		}
		s.NextUsed++
	}
	return q.mem.Store16(s.Used+ringIndex, s.NextUsed)
}

// Drain hands each available chain to serve, and then returns it to the driver.
func (q *Queue) Drain(serve func(*Chain) error) error {
	for {
		chain, err := q.Pop()
		if chain == nil {
			return err
		}
		if err := serve(chain); err != nil {
			return err
		}
		if err := q.Push(chain); err != nil {
			return err
		}
	}
}

// wantsInterrupt reports whether the driver asked for an interrupt for the chains pushed since the last call.
func (q *Queue) wantsInterrupt() (bool, error) {
	s := &q.state
	old := q.signalled
	q.signalled = s.NextUsed
	if old == s.NextUsed {
		return false, nil
	}
	if !q.Negotiated(featureEventIdx) {
		flags, err := q.mem.Load16(s.Avail)
		return flags&noInterrupt == 0, err
	}
	event, err := q.mem.Load16(s.Avail + ringEntries + 2*uint64(s.Size))
	return s.NextUsed-event-1 < s.NextUsed-old, err
}
