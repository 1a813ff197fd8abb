package netstack

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/torpor/torpor/internal/keeper/network/internal/wire"
)

// requestGrace is ample time for the stack to start the goroutine that serves a request.
const requestGrace = time.Second

// serveLink carries frames until the link or the session ends.
func (s *session) serveLink(link *os.File) {
	defer context.AfterFunc(s.ctx, func() { link.Close() })()
	missed := relayFrames(link, s.out, func(frame []byte) {
		if isRequest(frame) {
			s.unserved.Store(true)
		}
		s.inject(frame)
	})
	if s.unserved.Load() {
		// The keeper must not take the guest for idle before the stack has started to serve its last request.
		s.spawn(make(chan struct{}, 1), func(func()) {
			select {
			case <-time.After(requestGrace):
			case <-s.ctx.Done():
			}
		})
	}
	s.keeper.send(wire.Message{Op: wire.Unlinked, Missed: missed})
}

// isRequest reports whether an admissible frame may begin a connection or a lookup.
func isRequest(frame []byte) bool {
	if header.Ethernet(frame).Type() != header.IPv4ProtocolNumber {
		return false
	}
	ip := header.IPv4(frame[header.EthernetMinimumSize:])
	if ip.TransportProtocol() == header.TCPProtocolNumber && len(ip.Payload()) >= header.TCPMinimumSize {
		return header.TCP(ip.Payload()).Flags()&(header.TCPFlagSyn|header.TCPFlagAck) == header.TCPFlagSyn
	}
	return ip.TransportProtocol() == header.UDPProtocolNumber
}

// relayFrames joins a link to an outbox and to inject, and reports whether the guest missed something.
func relayFrames(link *os.File, out *outbox, inject func(frame []byte)) (missed bool) {
	stop, sentAll := make(chan struct{}), make(chan bool)
	go func() { sentAll <- send(link, out, stop) }()
	readAll := receive(link, out, inject)
	link.Close()
	close(stop)
	return out.unlinked(<-sentAll && readAll)
}

// receive returns when the link ends, and reports whether the VM had read all that was written to it.
func receive(link *os.File, out *outbox, inject func(frame []byte)) (readAll bool) {
	frame := make([]byte, maxFrame)
	for readAll = true; ; {
		switch size, err := link.Read(frame); {
		case errors.Is(err, syscall.ECONNRESET):
			readAll = false // The frames that it wrote are still to come.
		case err != nil:
			return readAll
		case isAcceptable(frame[:size]):
			out.noteGuestFrame()
			inject(frame[:size])
		}
	}
}

// send writes the outbox's frames to the link until stop, and reports whether it wrote every one that it took.
func send(link *os.File, out *outbox, stop <-chan struct{}) bool {
	for {
		select {
		case frame := <-out.frames:
			if _, err := link.Write(frame); err != nil {
				return false
			}
			recycle(frame)
		case <-stop:
			return true
		}
	}
}
