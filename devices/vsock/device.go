// Package vsock is a virtio socket device (section 5.10) whose host end is this process.
// The guest's address is 3. Only streams are offered.
//
// This package is not a stable API.
package vsock

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/torpor/torpor/devices/virtio"
)

const (
	receiveQueue  = 0
	transmitQueue = 1
	eventQueue    = 2

	// window is the most that a connection buffers in each direction.
	window = 256 << 10
	// maxAccepted bounds the connections that the guest opens, and with window the memory that it can fill.
	maxAccepted = 64
	// maxResets bounds the resets that wait for a guest which sends and does not receive.
	maxResets  = 256
	maxPayload = 64 << 10
	firstPort  = 1 << 30
)

// Acceptor decides on a connection that the guest opens to a port of the host. It must not block.
type Acceptor func(port uint32, conn *Conn) bool

// The steps of a transport reset.
const (
	resetNone = iota
	resetDue
	resetSent
)

// Device is a vsock device.
type Device struct {
	accept Acceptor
	kick   func()

	mu       sync.Mutex // for the fields below it, and for every Conn
	state    State
	reset    int
	closed   bool
	conns    map[ports]*Conn
	accepted int
	due      []*Conn // connections that may have a packet to send, served in turn
	resets   []ports
}

// New returns a device. With a nil accept the guest can open no connection.
func New(accept Acceptor) *Device {
	return &Device{accept: accept, conns: map[ports]*Conn{}, kick: func() {}}
}

// Info implements virtio.Device.
func (d *Device) Info() virtio.Info {
	return virtio.Info{Type: 19, Queues: 3, Config: binary.LittleEndian.AppendUint64(nil, guestCID), Prompt: true}
}

// SetKick implements virtio.Waker.
func (d *Device) SetKick(kick func()) { d.kick = kick }

// Reset implements virtio.Resetter.
func (d *Device) Reset() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.dropAll()
	d.state.EventBuffers, d.reset = 0, resetNone
}

// Close ends every connection, and refuses new ones.
func (d *Device) Close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	d.dropAll()
}

func (d *Device) dropAll() {
	for _, c := range d.conns {
		c.drop()
	}
	d.due, d.resets = nil, nil
}

// Process implements virtio.Device.
func (d *Device) Process(queues []*virtio.Queue) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.resetTransport(queues[eventQueue]); err != nil {
		return err
	}
	for len(d.resets) < maxResets {
		chain, err := queues[transmitQueue].Pop()
		if err != nil {
			return err
		}
		if chain == nil {
			break
		}
		if err := errors.Join(d.handlePacket(chain), queues[transmitQueue].Push(chain)); err != nil {
			return err
		}
	}
	// The guest handles a reset by closing every connection that it has by then, new ones included.
	if d.reset != resetNone {
		return nil
	}
	stalled := len(d.resets) >= maxResets
	err := d.deliver(queues[receiveQueue])
	if stalled && len(d.resets) < maxResets {
		d.kick()
	}
	return err
}

// resetTransport sends the reset event, and sees that it was handled when its buffer comes back.
func (d *Device) resetTransport(events *virtio.Queue) error {
	if d.reset == resetNone {
		return nil
	}
	if !events.Ready() {
		d.reset = resetNone
		return nil
	}
	buffers, err := events.Watch()
	if err != nil {
		return err
	}
	d.state.EventBuffers = max(d.state.EventBuffers, buffers)
	if d.reset == resetSent {
		if buffers == d.state.EventBuffers {
			d.reset = resetNone
		}
		return nil
	}
	chain, err := events.Pop()
	if chain == nil {
		return err
	}
	d.reset = resetSent
	_, err = chain.Write([]byte{0, 0, 0, 0}) // VIRTIO_VSOCK_EVENT_TRANSPORT_RESET
	return errors.Join(err, events.Push(chain))
}

// handlePacket handles one packet from the guest.
func (d *Device) handlePacket(chain *virtio.Chain) error {
	var raw [headerSize]byte
	if _, err := io.ReadFull(chain, raw[:]); err != nil {
		return errors.New("vsock packet has no header")
	}
	h, ours := decode(&raw)
	c := d.conns[h.ports]
	switch {
	case !ours:
	case c != nil && h.kind == typeStream:
		return c.handlePacket(h, chain)
	case h.op == opRequest && h.kind == typeStream && d.acceptConn(h):
	case h.op != opReset:
		d.resets = append(d.resets, h.ports)
	}
	return nil
}

func (d *Device) acceptConn(h header) bool {
	if d.accept == nil || d.closed || d.accepted == maxAccepted {
		return false
	}
	c := d.newConn(h.ports, opResponse)
	c.inbound, c.open, c.peerWindow, c.peerForwarded = true, true, h.window, h.forwarded
	d.accepted++
	if !d.accept(h.host, c) {
		c.drop()
		return false
	}
	c.schedule()
	return true
}

// deliver sends the guest what is waiting, for as long as it has buffers.
func (d *Device) deliver(queue *virtio.Queue) error {
	for len(d.resets) > 0 || len(d.due) > 0 {
		chain, err := queue.Pop()
		if chain == nil {
			return err
		}
		if chain.Writable() <= headerSize {
			return errors.New("vsock receive buffer has no room for data")
		}
		h, payload := d.next(min(chain.Writable()-headerSize, maxPayload))
		if h.op == 0 {
			queue.Unpop()
			return nil
		}
		var raw [headerSize]byte
		h.encode(&raw)
		_, headerErr := chain.Write(raw[:])
		_, payloadErr := chain.Write(payload)
		if err := errors.Join(headerErr, payloadErr, queue.Push(chain)); err != nil {
			return err
		}
	}
	return nil
}

// next returns the next packet for the guest, or one with no op.
func (d *Device) next(room int) (header, []byte) {
	if len(d.resets) > 0 {
		h := header{ports: d.resets[0], op: opReset}
		d.resets = d.resets[1:]
		return h, nil
	}
	for len(d.due) > 0 {
		c := d.due[0]
		d.due, c.scheduled = slices.Delete(d.due, 0, 1), false
		if h, payload := c.next(room); h.op != 0 {
			c.schedule()
			return h, payload
		}
	}
	return header{}, nil
}
