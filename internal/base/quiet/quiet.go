// Package quiet keeps the Go runtime from waking an idle guest, or interrupting a busy CPU.
package quiet

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strconv"
	"time"
)

// heapSlack is the garbage that a program may gather, beyond as much as is live.
const heapSlack = 4 << 20

// TimerSlack marks the timers of a quiet program. The runtime always keeps one, of a minute, for which no
// sandbox should be woken. The kernel's list of timers names no owners, but it shows each one's slack.
const TimerSlack = 50021 * time.Nanosecond

// Runtime stops the timers of the runtime, and has it use procs processors.
func Runtime(procs int) {
	// Setting it also stops the runtime from rereading its cgroup every second.
	runtime.GOMAXPROCS(procs)
	// With a percentage, the runtime also collects every two minutes, which
	// dirties pages of a guest that did nothing. A limit has no such timer.
	debug.SetGCPercent(-1)
	moveMemoryLimit(struct{}{})
	markTimers()
}

// markTimers gives every thread TimerSlack, which later ones inherit. Only root may, as in a guest.
func markTimers() {
	for _, thread := range threads() {
		setSlack(thread, TimerSlack)
	}
}

func setSlack(thread string, slack time.Duration) {
	_ = os.WriteFile("/proc/"+thread+"/timerslack_ns", strconv.AppendInt(nil, int64(slack), 10), 0)
}

// moveMemoryLimit sets the limit by the live heap, now and after each collection.
func moveMemoryLimit(struct{}) {
	samples := []metrics.Sample{
		{Name: "/gc/heap/live:bytes"},
		{Name: "/memory/classes/total:bytes"},
		{Name: "/memory/classes/heap/objects:bytes"},
		{Name: "/memory/classes/heap/free:bytes"},
		{Name: "/memory/classes/heap/released:bytes"},
	}
	metrics.Read(samples)
	value := func(i int) int64 { return int64(samples[i].Value.Uint64()) }
	overhead := value(1) - value(2) - value(3) - value(4)
	debug.SetMemoryLimit(overhead + 2*value(0) + heapSlack)
	runtime.AddCleanup(new(*int), moveMemoryLimit, struct{}{})
}

// CollectLate spares a program that seldom runs for long its first collections, up to a heap of 32 MiB.
func CollectLate() {
	usual := debug.SetGCPercent(800) // The first is due at this share of 4 MiB.
	runtime.AddCleanup(new(*int), func(percent int) { debug.SetGCPercent(percent) }, usual)
}
