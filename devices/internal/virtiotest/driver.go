// Package virtiotest is a guest's virtio driver, for testing devices without KVM.
package virtiotest

import (
	"encoding/binary"
	"testing"
	"time"

	"github.com/torpor/torpor/devices/virtio"
	"github.com/torpor/torpor/memmap"
)

const (
	ramSize   = 64 << 20
	queueSize = virtio.MaxQueueSize
	// Queue n has its descriptors, available ring and used ring in the three pages from ringsAt(n).
	dataStart = 1 << 20
	timeout   = time.Minute
)

func ringsAt(queue int) (desc, avail, used uint64) {
	desc = uint64(queue+1) << 14
	return desc, desc + 0x1000, desc + 0x2000
}

type queue struct {
	nextDesc, nextAvail, nextUsed uint16
	outputs                       map[uint16]uint64 // the address of each chain's writable buffer, by head
}

// Driver drives one device. It reuses descriptors and buffers in turn,
// so a test may keep at most 128 chains and 32 MiB in flight.
type Driver struct {
	Transport *virtio.Transport
	Memory    memmap.Physical
	// Broken receives the reason when the device goes into the needs-reset state.
	Broken chan error

	t          testing.TB
	interrupts chan struct{}
	queues     []queue
	nextData   uint64
}

// New sets a device up as Linux would, accepting its own features and none for rings.
func New(t testing.TB, device virtio.Device) *Driver {
	return NewAccepting(t, device, device.Info().Features)
}

// NewAccepting is New for a driver that knows only some of the device's features.
func NewAccepting(t testing.TB, device virtio.Device, features uint64) *Driver {
	ram, err := memmap.New(ramSize)
	if err != nil {
		t.Fatal(err)
	}
	d := &Driver{t: t, Memory: ram.Physical(), Broken: make(chan error, 1), interrupts: make(chan struct{}, 1), nextData: dataStart}
	d.Transport = virtio.New(device, d.host())
	t.Cleanup(func() {
		d.Transport.Pause()
		d.check(ram.Close())
	})
	d.Transport.Resume()
	d.Store(0x20, uint32(features))
	d.Store(0x24, 1)
	d.Store(0x20, uint32(features>>32)|1) // VIRTIO_F_VERSION_1
	d.Store(0x70, 11)
	for n := range device.Info().Queues {
		desc, avail, used := ringsAt(n)
		for _, w := range [][2]uint64{{0x30, uint64(n)}, {0x38, queueSize}, {0x80, desc}, {0x90, avail}, {0xa0, used}, {0x44, 1}} {
			d.Store(w[0], uint32(w[1]))
		}
		d.queues = append(d.queues, queue{outputs: map[uint16]uint64{}})
	}
	d.Store(0x70, 15)
	return d
}

func (d *Driver) host() virtio.Host {
	return virtio.Host{
		Memory:    d.Memory,
		Interrupt: func() { trySend(d.interrupts, struct{}{}) },
		Broken:    func(err error) { trySend(d.Broken, err) },
	}
}

func trySend[T any](c chan T, v T) {
	select {
	case c <- v:
	default:
	}
}

func (d *Driver) check(err error) {
	d.t.Helper()
	if err != nil {
		d.t.Fatal(err)
	}
}

// Restore pauses the transport, and continues from its state with the device that next returns.
func (d *Driver) Restore(next func() virtio.Device) {
	d.Transport.Pause()
	transport, err := virtio.Restore(d.Transport.State(), next(), d.host())
	d.check(err)
	d.Transport = transport
	transport.Resume()
}

// Store writes a register.
func (d *Driver) Store(reg uint64, value uint32) {
	d.Transport.Write(reg, binary.LittleEndian.AppendUint32(nil, value))
}

// Load reads a register.
func (d *Driver) Load(reg uint64) uint32 {
	var data [4]byte
	d.Transport.Read(reg, data[:])
	return binary.LittleEndian.Uint32(data[:])
}

func (d *Driver) allocate(n int) uint64 {
	if d.nextData+uint64(n) > ramSize {
		d.nextData = dataStart
	}
	d.nextData += uint64(n)
	return d.nextData - uint64(n)
}

// Submit offers a chain that holds in and has room for out bytes.
func (d *Driver) Submit(queue int, in []byte, out int) {
	readable := virtio.Segment{Addr: d.allocate(len(in)), Len: uint32(len(in))}
	d.check(d.Memory.Write(in, readable.Addr))
	d.SubmitSegments(queue, readable, virtio.Segment{Addr: d.allocate(out), Len: uint32(out)})
}

// SubmitSegments offers a chain of one readable and one writable buffer.
func (d *Driver) SubmitSegments(queue int, in, out virtio.Segment) {
	q, le := &d.queues[queue], binary.LittleEndian
	desc, avail, _ := ringsAt(queue)
	head := q.nextDesc
	q.nextDesc = (head + 2) % queueSize
	q.outputs[head] = out.Addr
	table := le.AppendUint16(le.AppendUint16(le.AppendUint32(le.AppendUint64(nil, in.Addr), in.Len), 1), head+1)
	table = le.AppendUint16(le.AppendUint16(le.AppendUint32(le.AppendUint64(table, out.Addr), out.Len), 2), 0)
	d.check(d.Memory.Write(table, desc+16*uint64(head)))
	d.check(d.Memory.Store16(avail+4+2*uint64(q.nextAvail%queueSize), head))
	q.nextAvail++
	d.check(d.Memory.Store16(avail+2, q.nextAvail))
	d.Store(0x50, uint32(queue))
}

// Poll returns what the device wrote to the next chain that it has returned, if there is one.
func (d *Driver) Poll(queue int) ([]byte, bool) {
	q := &d.queues[queue]
	_, _, used := ringsAt(queue)
	index, err := d.Memory.Load16(used + 2)
	d.check(err)
	if index == q.nextUsed {
		return nil, false
	}
	var entry [8]byte
	d.check(d.Memory.Read(entry[:], used+4+8*uint64(q.nextUsed%queueSize)))
	q.nextUsed++
	out := make([]byte, binary.LittleEndian.Uint32(entry[4:]))
	d.check(d.Memory.Read(out, q.outputs[binary.LittleEndian.Uint16(entry[:])]))
	return out, true
}

// Wait is Poll that waits for an interrupt, and fails the test if the device breaks.
func (d *Driver) Wait(queue int) []byte {
	d.t.Helper()
	for {
		if out, ok := d.Poll(queue); ok {
			return out
		}
		select {
		case <-d.interrupts:
		case err := <-d.Broken:
			d.t.Fatal(err)
		case <-time.After(timeout):
			d.t.Fatalf("queue %d: the device returned nothing", queue)
		}
	}
}

// Call is Submit and then Wait.
func (d *Driver) Call(queue int, in []byte, out int) []byte {
	d.t.Helper()
	d.Submit(queue, in, out)
	return d.Wait(queue)
}
