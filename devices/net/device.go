// Package net is a virtio network device (section 5.1).
//
// Its far side is a link: a SOCK_SEQPACKET socket that carries one Ethernet frame in each
// message. The link can come and go while the guest runs, and the guest never sees it do so.
// A pause loses no frame.
//
// On the link, the checksums of TCP and of the guest's UDP mean nothing. A segment may be as long as an IP packet. One
// for the guest that is longer than its connection allows is followed by that limit, in two bytes, big-endian.
// The device cuts it up for a guest that did not accept the offloads.
//
// This package is not a stable API.
package net

import (
	"errors"
	"os"
	"slices"
	"sync"

	"github.com/torpor/torpor/devices/virtio"
)

const (
	receiveQueue  = 0
	transmitQueue = 1

	featureMAC           = 1 << 5
	featureMergeBuffers  = 1 << 15
	featuresLargeSend    = 1<<0 | 1<<11 // CSUM and HOST_TSO4
	featuresLargeReceive = 1<<1 | 1<<7  // GUEST_CSUM and GUEST_TSO4

	// headerSize is that of struct virtio_net_hdr_v1.
	headerSize       = 12
	headerNumBuffers = 10

	ethernetSize = 14
	maxFrame     = ethernetSize + 65535
	trailerSize  = 2
	// maxBacklog is how many of the guest's frames wait for a link. Later ones are dropped.
	maxBacklog = 64
)

// mac is the same in every guest, since each is alone on its network.
var mac = []byte{0x02, 0x54, 0x50, 0x00, 0x00, 0x02}

// Device connects a guest to a link.
type Device struct {
	mu     sync.Mutex // for all fields
	kick   func()
	link   *link    // nil while there is none
	outbox [][]byte // frames that the link has yet to take
	flows  flows
	// payloads counts the frames for which hasPayload holds.
	payloads uint64
	arrived  arrival
	// The buffers are made when they are first needed, which for most guests is never.
	incoming, outgoing []byte
}

// New returns a device with no link.
func New() *Device {
	return &Device{kick: func() {}, flows: flows{}}
}

// Info implements virtio.Device.
func (d *Device) Info() virtio.Info {
	return virtio.Info{Type: 1, Features: featureMAC | featureMergeBuffers | featuresLargeSend | featuresLargeReceive, Queues: 2, Config: mac, Prompt: true}
}

// SetKick implements virtio.Waker.
func (d *Device) SetKick(kick func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.kick = kick
}

// Attach makes socket the device's link, in place of any other. It closes socket, even if it fails.
func (d *Device) Attach(socket *os.File) error {
	l, err := newLink(socket)
	if err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.detach()
	d.link = l
	d.outbox = append(d.outbox[:min(len(d.outbox), maxBacklog)], d.flows.probes()...)
	d.kick()
	return nil
}

// Close closes the link, if there is one.
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.detach()
	return nil
}

func (d *Device) detach() {
	if d.link != nil {
		d.link.close()
		d.link = nil
	}
}

// Process implements virtio.Device.
func (d *Device) Process(queues []*virtio.Queue) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	// Receive first: if that finds the link dead, what waited for room in it must move on.
	if err := d.receive(queues[receiveQueue]); err != nil {
		return err
	}
	return d.transmit(queues[transmitQueue])
}

func (d *Device) transmit(q *virtio.Queue) error {
	for d.flush() {
		chain, err := q.Pop()
		if chain == nil {
			return err
		}
		if size := chain.Readable(); size >= headerSize+ethernetSize && size <= headerSize+maxFrame && len(d.outbox) < maxBacklog {
			d.outgoing = slices.Grow(d.outgoing[:0], size)[:size]
			if _, err := chain.Read(d.outgoing); err != nil {
				return err
			}
			d.send(d.outgoing[headerSize:])
		}
		if err := q.Push(chain); err != nil {
			return err
		}
	}
	return nil
}

// send passes a frame of the guest's to the link, or else keeps a copy.
func (d *Device) send(frame []byte) {
	d.flows.sent(frame)
	d.count(frame)
	if d.link == nil || d.link.send(frame, d.kick) != nil {
		d.outbox = append(d.outbox, slices.Clone(frame))
	}
}

// flush empties the outbox into the link. It returns false if the link is
// full: the guest's frames then stay in its own queue, which slows it down.
func (d *Device) flush() bool {
	for d.link != nil && len(d.outbox) > 0 {
		switch err := d.link.send(d.outbox[0], d.kick); {
		case errors.Is(err, errNotReady):
			return false
		case err != nil:
			d.detach()
		default:
			d.outbox[0] = nil
			d.outbox = d.outbox[1:]
		}
	}
	return true
}
