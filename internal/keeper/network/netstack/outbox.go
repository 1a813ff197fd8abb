package netstack

import (
	"sync"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/torpor/torpor/internal/keeper/network/internal/wire"
)

const (
	// maxQueued is how many frames wait for the guest. Later ones are dropped.
	maxQueued = 512
	// maxRefused tells a guest that was put to sleep while it was catching up, and must be woken,
	// from one that has stopped reading, and may sleep. That many probes take about 15 s.
	maxRefused = 10
)

// kind is what a frame from the stack means to a program in the guest.
type kind int

const (
	ignorable     kind = iota // nothing: ARP, ICMP, or an acknowledgement
	retransmitted             // data, a new connection, or a close: TCP repeats it until the guest has it
	sentOnce                  // a datagram, a reset, or room for a stalled writer: nothing repeats it
	windowProbe               // that there is data, for which the guest had no room
)

// An outbox holds the frames for a guest, and decides which of them are worth a wake.
type outbox struct {
	frames chan []byte
	wake   func()

	mu      sync.Mutex // for the fields below it
	awake   bool
	refused int // window probes that the guest has had, awake, since its last data
	// unconfirmed says that the guest has sent nothing since a frame of kind sentOnce.
	unconfirmed bool
	// narrow has the last window of each connection on which the guest may be waiting for room.
	narrow map[flow]uint16
}

type flow struct {
	peer                tcpip.Address
	peerPort, guestPort uint16
}

func newOutbox(wake func()) *outbox {
	return &outbox{frames: make(chan []byte, maxQueued), wake: wake, narrow: map[flow]uint16{}}
}

// put takes a frame from the stack.
func (o *outbox) put(frame []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch kind := o.classify(frame); {
	case o.awake && kind == retransmitted:
		o.refused = 0
	case o.awake && kind == sentOnce:
		o.unconfirmed = true
	case o.awake && kind == windowProbe:
		o.refused++
	case o.awake:
	case kind == ignorable, kind == windowProbe && o.refused >= maxRefused:
		return
	default:
		defer o.wake()
	}
	select {
	case o.frames <- frame:
	default:
	}
}

// classify returns the kind of a frame. The caller holds mu.
func (o *outbox) classify(frame []byte) kind {
	if header.Ethernet(frame).Type() != header.IPv4ProtocolNumber {
		return ignorable
	}
	switch ip := header.IPv4(frame[header.EthernetMinimumSize:]); ip.TransportProtocol() {
	case header.UDPProtocolNumber:
		return sentOnce
	case header.TCPProtocolNumber:
		segment := header.TCP(ip.Payload())
		widened := o.noteWindow(flow{ip.SourceAddress(), segment.SourcePort(), segment.DestinationPort()}, segment)
		switch {
		case segment.Flags().Contains(header.TCPFlagRst):
			return sentOnce
		case segment.Flags() != header.TCPFlagAck, len(segment.Payload()) > 1:
			return retransmitted
		case widened:
			return sentOnce
		case len(segment.Payload()) == 1: // A probe repeats one byte that was acknowledged, with no PSH.
			return windowProbe
		}
	}
	return ignorable
}

// noteWindow reports whether a segment gives room on a connection that had little or none.
func (o *outbox) noteWindow(f flow, segment header.TCP) (widened bool) {
	was, narrow := o.narrow[f]
	delete(o.narrow, f)
	if segment.WindowSize() < wireFrame && !segment.Flags().Contains(header.TCPFlagRst) {
		if len(o.narrow) >= 2*(wire.MaxTCP+wire.MaxHalfClosed) { // Most of them have ended.
			clear(o.narrow)
		}
		o.narrow[f] = segment.WindowSize()
	}
	return narrow && segment.WindowSize() > was
}

func (o *outbox) linked() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.awake = true
}

// noteGuestFrame notes that the guest has sent a frame, and so is reading its own.
func (o *outbox) noteGuestFrame() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.unconfirmed = false
}

// unlinked reports whether a frame of kind sentOnce may have missed the guest.
// delivered says that it read every frame that had left the outbox.
func (o *outbox) unlinked(delivered bool) (missed bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	missed = o.unconfirmed && (!delivered || len(o.frames) > 0)
	o.awake, o.unconfirmed = false, false
	return missed
}
