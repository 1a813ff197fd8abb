package memmap

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// From <linux/userfaultfd.h>.
const (
	uffdAPI        = 0xAA
	uffdNew        = 0xAA00 // USERFAULTFD_IOC_NEW
	uffdioAPI      = 0xC018AA3F
	uffdioRegister = 0xC020AA00
	uffdioWake     = 0x8010AA02
	uffdioCopy     = 0xC028AA03
	uffdioZeropage = 0xC020AA04

	featureWPAsync  = 1 << 15
	registerMissing = 1
	registerWP      = 2
	copyModeWP      = 2

	messageSize    = 32 // struct uffd_msg
	eventPagefault = 0x12
	messageAddress = 16 // offset of arg.pagefault.address
)

// Requests returns the number of every ioctl that a running Pager issues, for a seccomp filter.
func Requests() []uint32 { return []uint32{uffdioWake, uffdioCopy, uffdioZeropage} }

// apiArg is struct uffdio_api.
type apiArg struct{ api, features, _ uint64 }

// rangeArg is struct uffdio_range.
type rangeArg struct{ start, length uint64 }

// registerArg is struct uffdio_register.
type registerArg struct {
	rangeArg
	mode, _ uint64
}

// copyArg is struct uffdio_copy.
type copyArg struct {
	dst          uint64
	src          *byte
	length, mode uint64
	done         int64
}

// zeroArg is struct uffdio_zeropage.
type zeroArg struct {
	rangeArg
	_    uint64
	done int64
}

// ErrNoUserfaultfd is returned when this user may not serve the kernel's page faults.
var ErrNoUserfaultfd = errors.New("userfaultfd is not available to this user (it needs access to /dev/userfaultfd, or vm.unprivileged_userfaultfd=1)")

// CanPage returns nil if this process may use Page.
func CanPage() error {
	fd, err := newUserfaultfd()
	if err != nil {
		return err
	}
	return unix.Close(int(fd))
}

// newUserfaultfd never asks for the user-mode-only kind, which does not serve KVM's faults.
func newUserfaultfd() (uintptr, error) {
	const flags = unix.O_CLOEXEC | unix.O_NONBLOCK
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, flags, 0, 0)
	if errno == 0 {
		return fd, nil
	}
	dev, err := unix.Open("/dev/userfaultfd", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("%w: %w", ErrNoUserfaultfd, errno)
	}
	defer unix.Close(dev)
	if fd, _, errno = unix.Syscall(unix.SYS_IOCTL, uintptr(dev), uffdNew, flags); errno != 0 {
		return 0, fmt.Errorf("%w: %w", ErrNoUserfaultfd, errno)
	}
	return fd, nil
}

// uffd is an open userfaultfd.
type uffd struct {
	file *os.File
	fd   uintptr
	// protect is set where the kernel itself lifts write protection at the first write (Linux 6.7).
	// KVM logs a page as dirty once the guest reads it, unless the host's mapping is read-only,
	// so without this a snapshot after a wake has to compare every page that was read.
	protect bool
}

func openUffd() (*uffd, error) {
	var errno unix.Errno
	for _, features := range []uint64{featureWPAsync, 0} {
		fd, err := newUserfaultfd()
		if err != nil {
			return nil, err
		}
		if errno = ioctl(fd, uffdioAPI, &apiArg{api: uffdAPI, features: features}); errno == 0 {
			return &uffd{file: os.NewFile(fd, "userfaultfd"), fd: fd, protect: features != 0}, nil
		}
		unix.Close(int(fd))
	}
	return nil, os.NewSyscallError("UFFDIO_API", errno)
}

func rangeOf(mem []byte) rangeArg { return rangeArg{addressOf(mem), uint64(len(mem))} }

func (u *uffd) register(mem []byte) error {
	arg := &registerArg{rangeArg: rangeOf(mem), mode: registerMissing}
	if u.protect {
		arg.mode |= registerWP
	}
	if errno := ioctl(u.fd, uffdioRegister, arg); errno != 0 {
		return os.NewSyscallError("UFFDIO_REGISTER", errno)
	}
	return nil
}

func (u *uffd) wake(mem []byte) error {
	arg := rangeOf(mem)
	if errno := ioctl(u.fd, uffdioWake, &arg); errno != 0 {
		return os.NewSyscallError("UFFDIO_WAKE", errno)
	}
	return nil
}

// install fills mem with data, or with the shared zero page if data is nil, and wakes its waiters.
func (u *uffd) install(mem, data []byte) error {
	for at, limit := 0, len(mem); at < len(mem); {
		done, errno := u.installOnce(mem[at:min(at+limit, len(mem))], data, at)
		switch {
		case done > 0:
			at += int(done)
		case errno == unix.EAGAIN: // the address space was changing
		case errno == unix.EEXIST: // already there
			at += PageSize
		case errno == unix.ENOENT && limit > PageSize: // the range spans two mappings
			limit = PageSize
		default:
			return os.NewSyscallError("UFFDIO_COPY", errno)
		}
	}
	return nil
}

func (u *uffd) installOnce(mem, data []byte, at int) (int64, unix.Errno) {
	if data == nil {
		arg := &zeroArg{rangeArg: rangeOf(mem)}
		errno := ioctl(u.fd, uffdioZeropage, arg)
		return arg.done, errno
	}
	arg := &copyArg{dst: addressOf(mem), src: &data[at], length: uint64(len(mem))}
	if u.protect {
		arg.mode = copyModeWP
	}
	errno := ioctl(u.fd, uffdioCopy, arg)
	return arg.done, errno
}
