package netstack

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"

	"github.com/torpor/torpor/internal/keeper/network/internal/wire"
)

// A session is one guest's stack and its connections.
type session struct {
	*endpoint
	keeper *keeper
	out    *outbox
	ctx    context.Context

	tcpSlots, udpSlots, lookupSlots chan struct{}
	halfClosed                      halfClosed
	// unserved says that nothing has been spawned since the guest's last request.
	unserved atomic.Bool

	mu     sync.Mutex // orders spawn and close, and guards open
	open   int        // connections, and lookups in progress
	cancel context.CancelFunc
	work   sync.WaitGroup
}

// serveSession runs a stack until the keeper closes conn.
func serveSession(conn wire.Conn) error {
	defer conn.Close()
	s, err := newSession(conn)
	if err != nil {
		return err
	}
	defer s.close()
	for {
		m, socket, err := conn.ReceiveSocket()
		switch {
		case err != nil:
			return nil
		case m.Op == wire.Link && socket == wire.NoSocket:
			return errors.New("there is no descriptor left for a guest's link")
		case m.Op == wire.Link:
			s.out.linked()
			s.work.Go(func() { s.serveLink(socket.File()) })
		case m.Op == wire.Accept:
			// This loop sends nothing itself, so the keeper and it cannot wait for each other.
			host := s.keeper.adopt(m.ID, socket)
			s.work.Go(func() { s.accept(host, m.Port) })
		case m.Op == wire.Abort:
			s.keeper.reset(m.ID)
		default:
			s.keeper.deliver(m, socket)
		}
	}
}

func newSession(conn wire.Conn) (*session, error) {
	s := &session{
		tcpSlots:    make(chan struct{}, wire.MaxTCP),
		udpSlots:    make(chan struct{}, wire.MaxUDP),
		lookupSlots: make(chan struct{}, wire.MaxLookups),
		halfClosed:  halfClosed{drops: map[*timedReader]func(){}},
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.keeper = newKeeper(s.ctx, conn)
	s.out = newOutbox(func() { s.keeper.send(wire.Message{Op: wire.Wake}) })
	var err error
	if s.endpoint, err = newEndpoint(gatewayMAC, wire.GatewayAddr, s.out.put); err != nil {
		return nil, err
	}
	if err := s.configure(); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *session) configure() error {
	if err := cmp.Or(
		// The stack stands in for every address, both ways.
		s.stack.SetPromiscuousMode(nicID, true),
		s.stack.SetSpoofing(nicID, true),
		// A sleeping guest could not answer ARP.
		s.stack.AddStaticNeighbor(nicID, ipv4.ProtocolNumber, toStack(wire.GuestAddr), guestMAC),
	); err != nil {
		return errors.New(err.String())
	}
	s.stack.SetTransportProtocolHandler(tcp.ProtocolNumber, tcp.NewForwarder(s.stack, receiveBuffer, wire.MaxTCP, s.forwardTCP).HandlePacket)
	s.stack.SetTransportProtocolHandler(udp.ProtocolNumber, udp.NewForwarder(s.stack, s.forwardUDP).HandlePacket)
	dns, err := gonet.DialUDP(s.stack, &tcpip.FullAddress{NIC: nicID, Addr: toStack(wire.DNSAddr), Port: dnsPort}, nil, ipv4.ProtocolNumber)
	if err != nil {
		return err
	}
	s.work.Go(func() { s.serveDNS(dns) })
	return nil
}

// spawn runs f, which serves one connection, if there is a slot for it. f may free the slot early.
func (s *session) spawn(slots chan struct{}, f func(freeSlot func())) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return false
	}
	select {
	case slots <- struct{}{}:
	default:
		return false
	}
	s.open++
	if s.open == 1 {
		s.keeper.send(wire.Message{Op: wire.Busy})
	}
	// This must follow Busy. Otherwise Unlinked could overtake that, and the keeper would end the session as idle.
	s.unserved.Store(false)
	s.work.Go(func() {
		freeSlot := sync.OnceFunc(func() { <-slots })
		f(freeSlot)
		freeSlot()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.open--
		if s.open == 0 {
			s.keeper.send(wire.Message{Op: wire.Quiet})
		}
	})
	return true
}

func (s *session) close() {
	s.mu.Lock()
	s.cancel()
	s.mu.Unlock()
	s.stack.Close()
	s.work.Wait()
	s.stack.Wait()
}
