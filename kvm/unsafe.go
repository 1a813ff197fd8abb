package kvm

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// call issues an ioctl whose argument is a pointer.
func call[T any](r request, fd int, arg *T) (int, error) {
	for {
		n, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), r.code, uintptr(unsafe.Pointer(arg)))
		if errno != unix.EINTR {
			return int(n), r.wrap(errno)
		}
	}
}

// value issues an ioctl whose argument is a number. Go's preemption signal
// interrupts even KVM_CREATE_VM, so it tries again after a signal.
func (r request) value(fd int, arg uintptr) (int, error) {
	for {
		n, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), r.code, arg)
		if errno != unix.EINTR {
			return int(n), r.wrap(errno)
		}
	}
}

func (r request) wrap(errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return os.NewSyscallError(r.name, errno)
}

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

func asRunData(b []byte) *runData { return (*runData)(unsafe.Pointer(unsafe.SliceData(b))) }
