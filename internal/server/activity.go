package server

import (
	"context"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/sandbox"
)

const (
	// minWindow is the shortest time over which a guest can be found quiet.
	minWindow = 50 * time.Millisecond
	// quietShare is the most of one CPU that a quiet guest uses, for its timers.
	quietShare   = 0.05
	statsTimeout = 5 * time.Second
)

// A sample is a reading of a VM's counters.
type sample struct {
	pid int
	at  time.Time
	cpu time.Duration
	sandbox.Stats
}

// activity tells from outside whether a guest is at work. It asks the guest nothing, so it keeps none awake.
type activity struct {
	last  sample
	quiet bool // in the window that ended with last
}

func measure(ctx context.Context, box *sandbox.Sandbox, pid int) (s sample, err error) {
	ctx, cancel := context.WithTimeout(ctx, statsTimeout)
	defer cancel()
	if s.Stats, err = box.Stats(ctx); err != nil {
		return sample{}, err
	}
	// This is the clock that clock_getcpuclockid(3) returns, and it needs no right over the process.
	const cpuClockSched = 2
	var cpu unix.Timespec
	if err := unix.ClockGettime(int32(^pid<<3|cpuClockSched), &cpu); err != nil {
		return sample{}, err
	}
	s.pid, s.at, s.cpu = pid, time.Now(), time.Duration(cpu.Nano())
	return s, nil
}

// restart begins a new window, and so leaves out what was done to the guest before.
func (a *activity) restart(ctx context.Context, box *sandbox.Sandbox) {
	*a = activity{}
	if info, err := box.Info(); err == nil && info.State == sandbox.Running {
		a.last, _ = measure(ctx, box, info.PID) // With no sample, the next one begins the window.
	}
}

// judge takes a sample. A guest is at work if it computed or used a device since the last one, or has a
// client or a lock, and is quiet only if it has been seen to do none of these.
func (a *activity) judge(now sample) (working, quiet bool) {
	window := now.at.Sub(a.last.at)
	switch {
	case now.Clients > 0 || now.Locks:
		working = true
	case now.pid != a.last.pid:
		*a = activity{last: now}
		return false, false
	case now.MMIOExits != a.last.MMIOExits:
		working = true
	case now.Idle < minWindow:
		a.quiet = false
		return false, false
	case window < minWindow:
		return false, a.quiet
	default:
		working = (now.cpu - a.last.cpu).Seconds() > quietShare*window.Seconds()
	}
	*a = activity{last: now, quiet: !working}
	return working, !working
}

// busy reports whether a running sandbox must stay awake. It is for a caller that has its turn.
func (s *scheduler) busy(ctx context.Context, e *entry, box *sandbox.Sandbox, info sandbox.Info) bool {
	now, err := measure(ctx, box, info.PID)
	if err != nil {
		return true
	}
	working, quiet := e.activity.judge(now)
	s.mu.Lock()
	defer s.mu.Unlock()
	if working {
		e.used = now.at
	} else if left := now.at.Add(-now.Idle); left.After(e.used) { // It had a client of another program.
		e.used = left
	}
	return !quiet || e.requests > 0
}
