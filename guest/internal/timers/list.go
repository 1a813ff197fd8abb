package timers

import (
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/base/quiet"
)

// userFunctions are the prefixes of what the kernel calls when a program's timer expires. The kernel's
// own timers, such as the scheduler's tick, call others.
var userFunctions = []string{
	"hrtimer_wakeup",   // sleeps, and the time-outs of poll, select, epoll, futexes and signals
	"timerfd_tmrproc",  // timerfd
	"posix_timer_fn",   // timer_create
	"it_real_fn",       // alarm and setitimer
	"alarmtimer_fired", // the _ALARM clocks
	"io_",              // io_uring
	"0x",               // anything, in a kernel that has no symbols
}

func readTimerList(proc string) ([]timer, error) {
	text, err := os.ReadFile(proc + "/timer_list")
	return parseTimerList(string(text)), err
}

// parseTimerList returns the timers of the user's programs. The kernel prints two lines for each,
// in kernel/time/timer_list.c, with the earliest and the latest time at which it may expire:
//
//	#0: <00000000e8c3ec49>, hrtimer_wakeup, S:01
//	# expires at 9000000000-9000050000 nsecs [in 4000000000 to 4000050000 nsecs]
func parseTimerList(text string) (timers []timer) {
	function := ""
	for line := range strings.Lines(text) {
		switch fields := strings.Fields(line); {
		case len(fields) == 0 || fields[0][0] != '#':
		case len(fields) == 4:
			function = fields[2]
		case len(fields) == 10 && slices.ContainsFunc(userFunctions, func(f string) bool { return strings.HasPrefix(function, f) }):
			earliest, err1 := strconv.ParseInt(fields[6], 10, 64)
			latest, err2 := strconv.ParseInt(fields[8], 10, 64)
			ours := time.Duration(latest-earliest) == quiet.TimerSlack
			if left := time.Duration(earliest); err1 == nil && err2 == nil && !ours && left < never {
				timers = append(timers, timer{id: fields[3], left: left})
			}
		}
	}
	return timers
}
