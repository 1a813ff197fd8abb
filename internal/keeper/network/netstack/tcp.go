package netstack

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"sync"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	guestwire "github.com/torpor/torpor/guest/wire"
	"github.com/torpor/torpor/internal/keeper/network/internal/wire"
)

// forwardTCP answers the guest's SYN only once the host has connected, so that
// the guest's connect fails when the host's does.
func (s *session) forwardTCP(request *tcp.ForwarderRequest) {
	if destination(request.ID()) == dnsServer {
		s.acceptDNS(request)
		return
	}
	served := s.spawn(s.tcpSlots, func(freeSlot func()) {
		host, err := s.keeper.dial(wire.DialTCP, destination(request.ID()))
		if err != nil {
			request.Complete(true)
			return
		}
		var events waiter.Queue
		guest, failed := request.CreateEndpoint(&events)
		request.Complete(failed != nil)
		if failed != nil {
			host.Abort()
			return
		}
		s.splice(host, guest, &events, freeSlot)
	})
	if !served {
		request.Complete(true)
	}
}

func (s *session) acceptDNS(request *tcp.ForwarderRequest) {
	served := s.spawn(s.lookupSlots, func(func()) {
		var events waiter.Queue
		guest, failed := request.CreateEndpoint(&events)
		request.Complete(failed != nil)
		if failed == nil {
			s.serveDNSStream(gonet.NewTCPConn(&events, guest))
		}
	})
	if !served {
		request.Complete(true)
	}
}

// accept hands a connection to a port of the guest. Its SYN is what wakes a sleeping one.
func (s *session) accept(host *hostConn, port uint16) {
	if host.file == nil || !s.spawn(s.tcpSlots, func(freeSlot func()) { s.connect(host, port, freeSlot) }) {
		host.Abort()
	}
}

// connect reaches a server in the guest. One that listens only on the guest's loopback is reached through init.
func (s *session) connect(host *hostConn, port uint16, freeSlot func()) {
	var guest tcpip.Endpoint
	var events *waiter.Queue
	if port != guestwire.LoopbackPort { // or the host's client could choose any port
		guest, events = s.dialGuest(port)
	}
	if guest == nil {
		if guest, events = s.dialGuest(guestwire.LoopbackPort); guest != nil {
			// A new connection has room for it, and splice sees any failure.
			_, _ = guest.Write(bytes.NewReader(binary.BigEndian.AppendUint16(nil, port)), tcpip.WriteOptions{})
		}
	}
	if guest == nil {
		host.Abort()
		return
	}
	s.splice(host, guest, events, freeSlot)
}

// dialGuest returns nil if the guest refuses the connection.
func (s *session) dialGuest(port uint16) (tcpip.Endpoint, *waiter.Queue) {
	events := new(waiter.Queue)
	guest, err := s.stack.NewEndpoint(tcp.ProtocolNumber, ipv4.ProtocolNumber, events)
	if err != nil {
		return nil, nil
	}
	entry, connected := waiter.NewChannelEntry(waiter.WritableEvents)
	events.EventRegister(&entry)
	defer events.EventUnregister(&entry)
	err = guest.Connect(tcpip.FullAddress{NIC: nicID, Addr: toStack(wire.GuestAddr), Port: port})
	if _, started := err.(*tcpip.ErrConnectStarted); started {
		select {
		case <-connected:
			err = guest.LastError()
		case <-s.ctx.Done():
		}
	}
	if err != nil {
		guest.Close()
		return nil, nil
	}
	return guest, events
}

// splice joins two connections, and returns when both are over. Half-closes pass through, and a
// failure on one side resets the other, so that neither takes a cut stream for a whole one.
func (s *session) splice(host *hostConn, ep tcpip.Endpoint, events *waiter.Queue, freeSlot func()) {
	guest := gonet.NewTCPConn(events, ep)
	defer guest.Close()
	defer host.Close()
	fail := func() {
		host.Abort()
		ep.Abort()
	}
	defer context.AfterFunc(s.ctx, fail)()

	fromHost := &timedReader{Reader: host}
	var inbound sync.WaitGroup
	defer inbound.Wait()
	inbound.Go(func() {
		if relay(guest, fromHost) != nil {
			fail()
		}
	})
	if host.upload(guest) != nil {
		fail()
		return
	}
	// The guest's stream is whole, and a reset would discard what the server has yet to receive of it.
	drop := func() {
		host.Close()
		fail()
	}
	defer s.halfClosed.add(fromHost, drop)()
	freeSlot()
	probe(ep)
	// The connection lasts until the guest has taken its last byte, which may be after a sleep.
	awaitEnd(s.ctx, ep, events)
	drop()
}

// relayBuffer is about as much data as one frame on the link can hold.
const relayBuffer = 56 << 10

type halfCloser interface {
	io.Writer
	CloseWrite() error
}

func relay(dst halfCloser, src io.Reader) error {
	if _, err := io.CopyBuffer(dst, src, make([]byte, relayBuffer)); err != nil {
		return err
	}
	return dst.CloseWrite()
}

// awaitEnd waits until ep is closed both ways, or reset.
func awaitEnd(ctx context.Context, ep tcpip.Endpoint, events *waiter.Queue) {
	entry, changed := waiter.NewChannelEntry(waiter.EventHUp | waiter.EventErr)
	events.EventRegister(&entry)
	defer events.EventUnregister(&entry)
	for ctx.Err() == nil {
		switch tcp.EndpointState(ep.State()) {
		case tcp.StateClose, tcp.StateTimeWait, tcp.StateError:
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}
