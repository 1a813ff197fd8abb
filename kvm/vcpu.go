package kvm

import (
	"encoding/binary"
	"errors"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// VCPU is a virtual CPU. All methods but SetImmediateExit belong to the thread that created it.
type VCPU struct {
	fd        int
	shared    []byte // the kvm_run mapping
	run       *runData
	xsaveSize int // 0 on a host without KVM_CAP_XSAVE2
}

// Close releases the vCPU.
func (c *VCPU) Close() error { return errors.Join(unix.Munmap(c.shared), unix.Close(c.fd)) }

// ExitReason is a KVM_EXIT_* number.
type ExitReason uint32

// The exits that a VMM with an in-kernel irqchip meets.
const (
	ExitIO            ExitReason = 2
	ExitMMIO          ExitReason = 6
	ExitShutdown      ExitReason = 8
	ExitFailEntry     ExitReason = 9
	ExitInterrupted   ExitReason = 10
	ExitInternalError ExitReason = 17
)

// Exit says why the guest stopped.
type Exit struct {
	Reason ExitReason
	// Addr is the port or the address of an access. For other exits it is the first word of their details.
	Addr  uint64
	Write bool
	// Data is what the guest wrote, or the place for what it reads. It is valid until the next Run.
	// String I/O carries several items of Size bytes.
	Data []byte
	Size int
}

// Run finishes the access that the last exit began, and runs the guest until the next one.
func (c *VCPU) Run() (Exit, error) {
	switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(c.fd), run.code, 0); errno {
	case 0:
	case unix.EINTR, unix.EAGAIN: // EAGAIN: a secondary vCPU has just had its start-up IPI
		return Exit{Reason: ExitInterrupted}, nil
	default:
		return Exit{}, run.wrap(errno)
	}
	le, details := binary.LittleEndian, c.run.exit[:]
	exit := Exit{Reason: c.run.reason, Addr: le.Uint64(details)}
	switch exit.Reason {
	case ExitIO:
		exit.Write, exit.Size, exit.Addr = details[0] == 1, int(details[1]), uint64(le.Uint16(details[2:]))
		exit.Data = c.shared[le.Uint64(details[8:]):][:exit.Size*int(le.Uint32(details[4:]))]
	case ExitMMIO:
		exit.Write, exit.Size = details[20] == 1, int(le.Uint32(details[16:]))
		exit.Data = details[8:][:exit.Size]
	}
	return exit, nil
}

// SetImmediateExit makes Run return ExitInterrupted, after finishing a pending access and before
// running any new instruction. A vCPU that is already in Run needs a signal as well.
func (c *VCPU) SetImmediateExit(on bool) {
	var flags uint32
	if on {
		flags = 1 << 8
	}
	atomic.StoreUint32(&c.run.flags, flags)
}

// NotifyPaused tells a guest that uses kvmclock that it was stopped, so that it reports no lockup.
func (c *VCPU) NotifyPaused() error {
	_, err := kvmclockCtrl.value(c.fd, 0)
	if errors.Is(err, unix.EINVAL) { // the guest does not use kvmclock
		return nil
	}
	return err
}

// PreFault maps a range of guest memory as a read of it would, without the exits. It needs CapPreFault.
func (c *VCPU) PreFault(addr, size uint64) error {
	for rest := (preFaultRange{addr: addr, size: size}); rest.size > 0; {
		if _, err := call(preFault, c.fd, &rest); err != nil {
			return err
		}
	}
	return nil
}
