package rig

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"

	"golang.org/x/sys/unix"
)

// launchPinned is launch for QEMU, with all its threads on one CPU.
//
// At each entry to and exit from a nested guest, QEMU 7.2 changes its word of pending interrupts
// without a lock. If its timer thread does so at that instant on another CPU, the interrupt is
// lost, and the rig sleeps for good. That happened about once in twenty minutes.
func (m *machine) launchPinned(cmd *exec.Cmd) error {
	runtime.LockOSThread() // the child inherits this thread's affinity
	defer runtime.UnlockOSThread()
	var allowed, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return os.NewSyscallError("sched_getaffinity", err)
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	claim := os.NewFile(uintptr(fd), "claim")
	defer claim.Close()
	cmd.ExtraFiles = append(cmd.ExtraFiles, claim)
	one.Set(claimCPU(fd, &allowed))
	if err := unix.SchedSetaffinity(0, &one); err != nil {
		return os.NewSyscallError("sched_setaffinity", err)
	}
	return errors.Join(m.launch(cmd), unix.SchedSetaffinity(0, &allowed))
}

// claimCPU prefers a CPU that no other rig has. The claim is the socket's abstract name, which ends with its holder.
func claimCPU(socket int, allowed *unix.CPUSet) int {
	var cpus []int
	for cpu := 0; len(cpus) < allowed.Count(); cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	rand.Shuffle(len(cpus), func(i, j int) { cpus[i], cpus[j] = cpus[j], cpus[i] })
	for _, cpu := range cpus {
		if unix.Bind(socket, &unix.SockaddrUnix{Name: fmt.Sprint("@torpor-rig-cpu-", cpu)}) == nil {
			return cpu
		}
	}
	return cpus[0]
}
