// Package virtio is the virtio 1.2 MMIO transport and its split virtqueues.
//
// A device does all its work on guest memory inside Process, which the transport calls from one
// goroutine at a time. A paused transport is therefore drained, and its state can be saved.
// Nothing that the guest controls is trusted: a driver that breaks the rules gets
// DEVICE_NEEDS_RESET, and the host carries on.
//
// This package is not a stable API.
package virtio

// Memory is the guest's physical memory. Every method checks its range.
type Memory interface {
	Read(p []byte, addr uint64) error
	Write(p []byte, addr uint64) error
	// Load16 and Store16 are single accesses, and Store16 is a full barrier.
	Load16(addr uint64) (uint16, error)
	Store16(addr uint64, value uint16) error
}

// Info describes a device to its driver. It never changes.
type Info struct {
	Type     uint32 // the device ID of the specification's section 5
	Features uint64 // the device's own bits; the transport adds its own
	Queues   int
	Config   []byte // the read-only configuration space
	// Prompt says that Process never waits for the host. A vCPU that notifies such a device
	// calls it at once, which costs less than waking another thread, unless the guest is sending a stream.
	Prompt bool
}

// Device is what sits behind a Transport.
type Device interface {
	Info() Info
	// Process does all the work that is possible now, and does not wait for more. It is called
	// after the guest notifies any queue, after a kick, and after every resume. A queue that the
	// driver has not set up is empty. An error puts the device in the needs-reset state.
	Process(queues []*Queue) error
}

// Waker is a Device that also has work from the host's side.
type Waker interface {
	// SetKick hands over a function that schedules a call of Process. It never blocks.
	SetKick(kick func())
}

// Resetter is a Device that holds chains or connections, and must drop them when its driver resets it.
type Resetter interface {
	// Reset is never called during Process.
	Reset()
}
