package quiet

import (
	"os"
	"runtime"
	"time"
)

// MonitorSlack is the TimerSlack of the runtime's monitor thread. After each pause of a program, that thread polls
// fifty times at intervals of 20 µs. In a guest each poll takes three exits, and on a lone CPU it displaces real work.
const MonitorSlack = 4*time.Millisecond + TimerSlack

// SpareLoneCPU gives the monitor thread MonitorSlack if the program has one CPU. Only root may.
func SpareLoneCPU() {
	if runtime.NumCPU() > 1 {
		return
	}
	if all := threads(); len(all) > monitor {
		setSlack(all[monitor], MonitorSlack)
	}
}

// monitor is that thread's place among threads: the runtime starts it before any other.
const monitor = 1

// threads returns the ids of this process's threads, oldest first.
func threads() []string {
	dir, err := os.Open("/proc/self/task")
	if err != nil {
		return nil
	}
	defer dir.Close()
	ids, _ := dir.Readdirnames(0)
	return ids
}
