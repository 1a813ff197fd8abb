package outlog

import (
	"bytes"
	"slices"
	"sort"
	"sync"
)

// minTail is the output that a log keeps however full its pool is.
const minTail = 1 << 10

// A Pool bounds the memory of many logs together. When it is full, the largest log loses its oldest
// output first. What readers have yet to acknowledge is never lost: once the pool is half full, a
// writer may run only one window ahead of them.
type Pool struct {
	limit int

	mu   sync.Mutex // guards everything below, and all the pool's logs
	logs []*Log
	cost int
	// spare is a dropped segment, for the next to reuse: a guest pays for each page that it dirties.
	spare []byte
}

// NewPool returns a pool that keeps limit bytes.
func NewPool(limit int) *Pool { return &Pool{limit: limit} }

// Release takes the log out of its pool's account, for when nobody can attach to it any more.
func (l *Log) Release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.released {
		l.released = true
		l.pool.cost -= l.cost
		l.pool.logs = slices.DeleteFunc(l.pool.logs, func(other *Log) bool { return other == l })
	}
}

// The functions below need the lock held.

func (l *Log) charge(cost int) {
	l.cost += cost
	if !l.released {
		l.pool.cost += cost
	}
}

// shrink drops output until the pool is within its limit, or readers hold all that is left.
func (p *Pool) shrink() {
	for p.cost > p.limit {
		var largest *Log
		for _, l := range p.logs {
			if (largest == nil || l.cost > largest.cost) && l.cost > 2*minTail && l.firstHeld() > 0 {
				largest = l
			}
		}
		if largest == nil {
			return
		}
		largest.dropSome()
	}
}

// dropSome drops the oldest segment, or half of it if that is most of the log.
func (l *Log) dropSome() {
	oldest := &l.segments[0]
	if len(oldest.Data) < max(l.cost/2, minTail) {
		l.dropOldest()
		return
	}
	half := len(oldest.Data) / 2
	oldest.Offset, oldest.Data = oldest.Offset+uint64(half), bytes.Clone(oldest.Data[half:])
	l.charge(-half)
}

// holdsTooMuch reports whether readers hold more of this log than the pool can spare.
func (l *Log) holdsTooMuch() bool {
	if l.pool.cost <= l.pool.limit/2 {
		return false
	}
	held := l.segments[l.firstHeld():]
	return len(held) > 0 && l.end-held[0].Offset+uint64(len(held))*segmentCost > l.config.Window
}

// firstHeld returns the index of the first segment that a reader has yet to acknowledge in full.
func (l *Log) firstHeld() int {
	acked := l.end
	for _, r := range l.readers {
		acked = min(acked, r.acked)
	}
	return sort.Search(len(l.segments), func(i int) bool { return l.segments[i].end() > acked })
}
