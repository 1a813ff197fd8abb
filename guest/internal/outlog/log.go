// Package outlog holds a process's output, addressed by offset and apart from
// any connection.
//
// A log keeps a bounded tail. It never drops what a reader has yet to
// acknowledge: the writer waits instead. A reader whose connection breaks keeps
// that hold for a grace period, because it cannot be told whether it is asleep
// and will come back or is gone.
package outlog

import (
	"errors"
	"sync"
	"time"
)

const (
	segmentSize = 128 << 10
	// segmentCost is charged for each segment beyond its bytes, which bounds
	// the memory of a process that switches streams after every byte.
	segmentCost = 64
)

// ErrDiscarded is Append's error once the log has been discarded.
var ErrDiscarded = errors.New("the output is no longer wanted")

// A Piece is a run of one stream's bytes.
type Piece struct {
	Offset uint64
	Stderr bool
	Data   []byte // a reader may use its part without the lock, until it has acknowledged it or is detached
}

func (p Piece) end() uint64 { return p.Offset + uint64(len(p.Data)) }

// Config sizes a log.
type Config struct {
	Retain int    // the bytes to keep; well over Window
	Window uint64 // how far a reader may run ahead of its last Ack
	Grace  time.Duration
	// OnAbandoned, if set, is called when the last reader's grace runs out.
	OnAbandoned func()
}

// A Log is the output of one process.
type Log struct {
	config Config
	pool   *Pool

	mu        *sync.Mutex // the pool's; guards everything below, and the log's Readers
	changed   sync.Cond
	segments  []Piece
	cost      int
	end       uint64
	closed    bool
	discarded bool
	released  bool
	readers   []*Reader
}

// New returns an empty log, which counts against the pool until its Release.
func (p *Pool) New(config Config) *Log {
	l := &Log{config: config, pool: p, mu: &p.mu}
	l.changed.L = l.mu
	p.mu.Lock()
	defer p.mu.Unlock()
	p.logs = append(p.logs, l)
	return l
}

// Append adds data, first waiting while the log is full of unacknowledged bytes.
func (l *Log) Append(stderr bool, data []byte) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(data) > 0 {
		for !l.discarded && (!l.trim() || l.holdsTooMuch()) {
			l.changed.Wait()
		}
		if l.discarded {
			return ErrDiscarded
		}
		if n := len(l.segments); n == 0 || l.segments[n-1].Stderr != stderr || len(l.segments[n-1].Data) == segmentSize {
			next := Piece{Offset: l.end, Stderr: stderr}
			if n > 0 && len(l.segments[n-1].Data) == segmentSize {
				// A flood is likely to fill this one too, and growing it would copy it.
				if next.Data, l.pool.spare = l.pool.spare, nil; next.Data == nil {
					next.Data = make([]byte, 0, segmentSize)
				}
			}
			l.segments = append(l.segments, next)
			l.charge(segmentCost)
		}
		last := &l.segments[len(l.segments)-1]
		n := min(len(data), segmentSize-len(last.Data))
		last.Data, data = append(last.Data, data[:n]...), data[n:]
		l.charge(n)
		l.end += uint64(n)
		l.pool.shrink()
		l.changed.Broadcast()
	}
	return nil
}

// trim drops the oldest segments that no reader holds, until the log has room.
// It reports whether it has.
func (l *Log) trim() bool {
	for l.cost > l.config.Retain {
		if l.firstHeld() == 0 {
			return false
		}
		if oldest := l.segments[0].Data; len(oldest) == segmentSize {
			l.pool.spare = oldest[:0]
		}
		l.dropOldest()
	}
	return true
}

func (l *Log) dropOldest() {
	l.charge(-len(l.segments[0].Data) - segmentCost)
	l.segments[0] = Piece{}
	l.segments = l.segments[1:]
}

// Close marks the end of the output.
func (l *Log) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.changed.Broadcast()
}

// Discard makes Append fail, now and from now on.
func (l *Log) Discard() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.discarded = true
	l.changed.Broadcast()
}

// Stats describes a log.
type Stats struct {
	End  uint64 // the offset after the last byte
	Cost int    // the memory in use
	Held bool   // it has a reader, connected or in its grace period
}

// Stats returns the log's present state.
func (l *Log) Stats() Stats {
	l.mu.Lock()
	defer l.mu.Unlock()
	return Stats{End: l.end, Cost: l.cost, Held: len(l.readers) > 0}
}
