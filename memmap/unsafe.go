package memmap

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	private   = unix.MAP_PRIVATE | unix.MAP_NORESERVE
	anonymous = private | unix.MAP_ANONYMOUS
)

// remap replaces an extent with a private mapping of fd at the same offset, or with zeros if fd is -1.
func (r *RAM) remap(e Extent, fd int) error {
	flags, off := private, e.Off
	if fd < 0 {
		flags, off = anonymous, 0
	}
	if _, err := unix.MmapPtr(fd, off, unsafe.Pointer(&r.mem[e.Off]), uintptr(e.Len), readWrite, flags|unix.MAP_FIXED); err != nil {
		return fmt.Errorf("map %d bytes of RAM at %#x: %w", e.Len, e.Off, err)
	}
	return nil
}

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// The compiler must neither cache nor reorder these accesses, and does not across a call.

//go:noinline
func load16(b []byte) uint16 { return *(*uint16)(unsafe.Pointer(&b[0])) }

//go:noinline
func store16(b []byte, v uint16) { *(*uint16)(unsafe.Pointer(&b[0])) = v }

func ioctl[T any](fd uintptr, request uintptr, arg *T) unix.Errno {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, request, uintptr(unsafe.Pointer(arg)))
	return errno
}
