// Package soaklog keeps the figures of an endurance run: how long each kind of step takes, and what the run holds on to.
package soaklog

import (
	"bytes"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"
)

// Cycles returns the length of a run: $SOAK_CYCLES, or else usual.
func Cycles(usual int) int {
	if n, err := strconv.Atoi(os.Getenv("SOAK_CYCLES")); err == nil {
		return n
	}
	return usual
}

// Footprint is what a run holds at one moment.
type Footprint struct {
	HomeBytes, HeapBytes               int64
	Descriptors, Goroutines, Processes int
}

// Log is the record of one run on one home.
type Log struct {
	t       testing.TB
	home    string
	took    map[string][]time.Duration // since the last report
	reports []Footprint
}

// New starts a log.
func New(t testing.TB, home string) *Log {
	return &Log{t: t, home: home, took: map[string][]time.Duration{}}
}

// Step times one step, which returns its own name.
func (l *Log) Step(step func() string) {
	began := time.Now()
	name := step()
	l.took[name] = append(l.took[name], time.Since(began))
}

// Report prints the footprint, and the steps since the last report. Call it after a gc.
func (l *Log) Report(cycle int) {
	f := l.footprint()
	l.reports = append(l.reports, f)
	line := fmt.Sprintf("cycle %d: home %d MiB, heap %d MiB, %d descriptors, %d goroutines, %d processes; p50/p99 ms:",
		cycle, f.HomeBytes>>20, f.HeapBytes>>20, f.Descriptors, f.Goroutines, f.Processes)
	for _, name := range slices.Sorted(maps.Keys(l.took)) {
		took := slices.Sorted(slices.Values(l.took[name]))
		line += fmt.Sprintf(" %s %d/%d", name, took[len(took)/2].Milliseconds(), took[len(took)*99/100].Milliseconds())
	}
	clear(l.took)
	l.t.Log(line)
}

// CheckForLeaks compares the last report with the first. The slack is for what the mix of
// steps happens to leave running, and is far below one leak in each cycle.
func (l *Log) CheckForLeaks() {
	first, last := l.reports[0], l.reports[len(l.reports)-1]
	if last.Descriptors > first.Descriptors+16 || last.Goroutines > first.Goroutines+16 || last.Processes > first.Processes+6 ||
		last.HeapBytes > 2*first.HeapBytes+32<<20 || last.HomeBytes > 4*first.HomeBytes {
		l.t.Errorf("the run grew from %+v to %+v", first, last)
	}
}

func (l *Log) footprint() Footprint {
	var memory runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&memory)
	descriptors, _ := os.ReadDir("/proc/self/fd")
	f := Footprint{HomeBytes: Allocated(l.home), HeapBytes: int64(memory.HeapAlloc), Descriptors: len(descriptors), Goroutines: runtime.NumGoroutine()}
	commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range commands {
		if line, _ := os.ReadFile(path); bytes.Contains(line, []byte(l.home)) {
			f.Processes++
		}
	}
	return f
}

// Allocated returns the bytes that the files under a folder take on disk. It skips those that vanish meanwhile.
func Allocated(dir string) (n int64) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var stat syscall.Stat_t
		if syscall.Lstat(path, &stat) == nil {
			n += 512 * stat.Blocks
		}
		return nil
	})
	return n
}
