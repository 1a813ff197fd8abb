package netstack

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math"
	"net/netip"
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/link/ethernet"
	"gvisor.dev/gvisor/pkg/tcpip/network/arp"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"

	"github.com/torpor/torpor/internal/keeper/network/internal/wire"
)

const (
	guestMAC   = "\x02\x54\x50\x00\x00\x02"
	gatewayMAC = "\x02\x54\x50\x00\x00\x01"
	nicID      = 1
	// A frame on the guest's network has at most wireFrame bytes. On the link, one of TCP may have maxFrame: see package devices/net.
	wireFrame = header.EthernetMinimumSize + 1500
	maxFrame  = header.EthernetMinimumSize + math.MaxUint16
	// These are for each connection. What is sent to the guest should last for several of the longest frames.
	receiveBuffer = 128 << 10
	sendBuffer    = 256 << 10
)

// An endpoint is a stack with one Ethernet interface, whose frames are plain slices.
type endpoint struct {
	*channel.Endpoint
	stack *stack.Stack
	emit  func(frame []byte)
}

func newEndpoint(mac tcpip.LinkAddress, addr netip.Addr, emit func([]byte)) (*endpoint, error) {
	e := &endpoint{Endpoint: channel.New(0, wireFrame, mac), stack: newStack(), emit: emit}
	e.LinkEPCapabilities, e.SupportedGSOKind = stack.CapabilityRXChecksumOffload, stack.HostGSOSupported
	own := tcpip.ProtocolAddress{Protocol: ipv4.ProtocolNumber, AddressWithPrefix: toStack(addr).WithPrefix()}
	if err := cmp.Or(
		tuneTCP(e.stack),
		e.stack.CreateNIC(nicID, ethernet.New(e)),
		e.stack.AddProtocolAddress(nicID, own, stack.AddressProperties{}),
	); err != nil {
		e.stack.Destroy()
		return nil, errors.New(err.String())
	}
	e.stack.AddRoute(tcpip.Route{Destination: header.IPv4EmptySubnet, NIC: nicID})
	return e, nil
}

func newStack() *stack.Stack {
	return stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol, arp.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol, udp.NewProtocol},
	})
}

// tuneTCP fits TCP to a link that never reorders, and loses a whole window when its guest sleeps.
func tuneTCP(s *stack.Stack) tcpip.Error {
	for _, option := range []tcpip.SettableTransportProtocolOption{
		// A guest may sleep for any length of time, so never give up on it, nor back off far.
		new(tcpip.TCPMaxRetriesOption(math.MaxUint32)),
		new(tcpip.TCPMaxRTOOption(2 * time.Second)),
		// No old duplicate can arrive, and lingering connections would escape wire.MaxTCP.
		new(tcpip.TCPTimeWaitTimeoutOption(0)),
		// With RACK, the stack takes seconds to recover from the loss of a window.
		new(tcpip.TCPRecovery(0)),
		new(tcpip.TCPSACKEnabled(true)),
		&tcpip.TCPSendBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: sendBuffer, Max: sendBuffer},
		&tcpip.TCPReceiveBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: receiveBuffer, Max: receiveBuffer},
	} {
		if err := s.SetTransportProtocolOption(tcp.ProtocolNumber, option); err != nil {
			return err
		}
	}
	return nil
}

// GSOMaxSize implements stack.GSOEndpoint.
func (*endpoint) GSOMaxSize() uint32 { return math.MaxUint16 }

// WritePackets implements stack.LinkEndpoint.
func (e *endpoint) WritePackets(packets stack.PacketBufferList) (int, tcpip.Error) {
	for _, p := range packets.AsSlice() {
		frame := newFrame(p.Size())
		for _, part := range p.AsSlices() {
			frame = append(frame, part...)
		}
		if gso := p.GSOOptions; gso.Type != stack.GSONone && p.Data().Size() > int(gso.MSS) {
			frame = binary.BigEndian.AppendUint16(frame, gso.MSS)
		}
		e.emit(frame)
	}
	return packets.Len(), nil
}

// A longFrame has room for any frame, and the two bytes that may follow it.
type longFrame = [maxFrame + 2]byte

var longFrames = sync.Pool{New: func() any { return new(longFrame) }}

// newFrame returns an empty frame with room for size bytes.
func newFrame(size int) []byte {
	if size <= maxFrame/8 {
		return make([]byte, 0, size+2)
	}
	return longFrames.Get().(*longFrame)[:0]
}

// recycle takes back a frame that has been sent.
func recycle(frame []byte) {
	if cap(frame) == len(longFrame{}) {
		longFrames.Put((*longFrame)(frame[:cap(frame)]))
	}
}

func (e *endpoint) inject(frame []byte) {
	p := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(frame)})
	defer p.DecRef()
	e.InjectInbound(0, p)
}

// isAcceptable reports whether the stack should see a frame from the guest. Since the stack stands
// in for every address, it would otherwise answer pings for hosts that it never asked, claim the
// guest's own address, and keep a neighbour for every source that the guest made up.
func isAcceptable(frame []byte) bool {
	if len(frame) < header.EthernetMinimumSize {
		return false
	}
	ours := func(addr tcpip.Address) bool {
		return addr == toStack(wire.GatewayAddr) || addr == toStack(wire.DNSAddr)
	}
	switch payload := frame[header.EthernetMinimumSize:]; header.Ethernet(frame).Type() {
	case header.ARPProtocolNumber:
		request := header.ARP(payload)
		return request.IsValid() && tcpip.AddrFrom4Slice(request.ProtocolAddressSender()) == toStack(wire.GuestAddr) &&
			ours(tcpip.AddrFrom4Slice(request.ProtocolAddressTarget()))
	case header.IPv4ProtocolNumber:
		ip := header.IPv4(payload)
		return ip.IsValid(len(ip)) && ip.SourceAddress() == toStack(wire.GuestAddr) &&
			(ip.TransportProtocol() != header.ICMPv4ProtocolNumber || ours(ip.DestinationAddress()))
	}
	return false
}

func toStack(addr netip.Addr) tcpip.Address { return tcpip.AddrFrom4(addr.As4()) }

func destination(id stack.TransportEndpointID) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4(id.LocalAddress.As4()), id.LocalPort)
}
