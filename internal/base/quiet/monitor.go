package quiet

import (
	"os"
	"runtime"
	"time"
)

// monitorSlack is how late the runtime's monitor thread may wake on a lone CPU. The threads that it
// starts inherit this, and so do their children, so a program that has more CPUs is left alone.
const monitorSlack = 4 * time.Millisecond

// SpareLoneCPU slows the monitor thread of a program that has one CPU. Only root may. After each pause
// of the program, that thread polls fifty times at intervals of 20 µs, and each poll displaces real work.
func SpareLoneCPU() {
	if runtime.NumCPU() > 1 {
		return
	}
	if all := threads(); len(all) > monitor {
		setSlack(all[monitor], monitorSlack)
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
