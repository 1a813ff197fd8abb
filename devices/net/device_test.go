package net

import (
	"bytes"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/torpor/torpor/devices/internal/virtiotest"
	"github.com/torpor/torpor/devices/virtio"
	"github.com/torpor/torpor/internal/base/testutil"
)

// attach gives d a new link, and returns the host's end.
func attach(t *testing.T, d *Device) *os.File {
	t.Helper()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	testutil.Check(t, err)
	testutil.Check(t, unix.SetsockoptInt(fds[0], unix.SOL_SOCKET, unix.SO_SNDBUF, 4096))
	testutil.Check(t, d.Attach(os.NewFile(uintptr(fds[0]), "device")))
	host := os.NewFile(uintptr(fds[1]), "host")
	testutil.Check(t, host.SetDeadline(time.Now().Add(time.Minute)))
	t.Cleanup(func() { host.Close(); d.Close() })
	return host
}

func read(t *testing.T, host *os.File) []byte {
	t.Helper()
	frame := make([]byte, 2*maxFrame)
	n, err := host.Read(frame)
	testutil.Check(t, err)
	return frame[:n]
}

func write(t *testing.T, host *os.File, frame []byte) {
	t.Helper()
	_, err := host.Write(frame)
	testutil.Check(t, err)
}

func numbered(i int) []byte { return bytes.Repeat([]byte{byte(i)}, 1514-i) }

func packet(frame []byte) []byte { return append(make([]byte, headerSize), frame...) }

func expectNumbered(t *testing.T, got []byte, i int) {
	t.Helper()
	if !bytes.Equal(got, numbered(i)) {
		t.Fatalf("got %d bytes starting %.4x, want frame %d", len(got), got, i)
	}
}

func TestFullLinkLosesNothing(t *testing.T) {
	d := New()
	guest, host := virtiotest.New(t, d), attach(t, d)
	for i := range 120 {
		guest.Submit(transmitQueue, packet(numbered(i)), 0)
	}
	for i := range 120 {
		expectNumbered(t, read(t, host), i)
	}
}

func TestFramesWaitForBuffersAndAcrossAPause(t *testing.T) {
	d := New()
	guest, host := virtiotest.New(t, d), attach(t, d)
	for i := range 20 {
		guest.Transport.Pause()
		write(t, host, numbered(i))
		guest.Transport.Resume()
	}
	for i := range 20 {
		expectNumbered(t, guest.Call(receiveQueue, nil, headerSize+maxFrame)[headerSize:], i)
	}
	guest.Submit(receiveQueue, nil, headerSize+maxFrame)
	write(t, host, numbered(20))
	expectNumbered(t, guest.Wait(receiveQueue)[headerSize:], 20)
}

func TestBacklogIsBoundedAndOutlivesALink(t *testing.T) {
	d := New()
	guest := virtiotest.New(t, d)
	attach(t, d).Close()
	for i := range maxBacklog + 10 {
		guest.Call(transmitQueue, packet(numbered(i)), 0)
	}
	host := attach(t, d)
	guest.Submit(transmitQueue, packet(numbered(200)), 0)
	for i := range maxBacklog {
		expectNumbered(t, read(t, host), i)
	}
	expectNumbered(t, read(t, host), 200)
}

func TestFramesOfABadSizeAreDropped(t *testing.T) {
	d := New()
	guest, host := virtiotest.NewAccepting(t, d, featureMAC), attach(t, d)
	for _, size := range []int{0, headerSize, headerSize + maxFrame + 1, 1 << 20} {
		guest.Call(transmitQueue, make([]byte, size), 0)
	}
	guest.Call(transmitQueue, packet(numbered(1)), 0)
	expectNumbered(t, read(t, host), 1)
	write(t, host, numbered(2))
	if got := guest.Call(receiveQueue, nil, 100); len(got) != 0 {
		t.Errorf("a small buffer got %d bytes", len(got))
	}
}

var guestAddr, peerAddr = tcpip.AddrFrom4([4]byte{10, 0, 2, 15}), tcpip.AddrFrom4([4]byte{192, 0, 2, 1})

// tcpFrame builds a segment with another implementation than the device's.
func tcpFrame(fromGuest bool, port uint16, flags header.TCPFlags, seq, ack uint32) []byte {
	ipFields := header.IPv4Fields{TotalLength: ipSize + tcpSize, Flags: header.IPv4FlagDontFragment, TTL: 64, Protocol: protocolTCP, SrcAddr: guestAddr, DstAddr: peerAddr}
	tcpFields := header.TCPFields{SrcPort: port, DstPort: 80, SeqNum: seq, AckNum: ack, DataOffset: tcpSize, Flags: flags, WindowSize: 500}
	if !fromGuest {
		ipFields.SrcAddr, ipFields.DstAddr, tcpFields.SrcPort, tcpFields.DstPort = peerAddr, guestAddr, 80, port
	}
	ip, tcp := make(header.IPv4, ipSize), make(header.TCP, tcpSize)
	ip.Encode(&ipFields)
	ip.SetChecksum(^ip.CalculateChecksum())
	tcp.Encode(&tcpFields)
	tcp.SetChecksum(^tcp.CalculateChecksum(header.PseudoHeaderChecksum(protocolTCP, guestAddr, peerAddr, tcpSize)))
	return slices.Concat(mac, mac, []byte{8, 0}, []byte(ip), []byte(tcp))
}

func TestRestoredDeviceProbesOpenConnections(t *testing.T) {
	d := New()
	guest, host := virtiotest.New(t, d), attach(t, d)
	exchange := func(port uint16, flags header.TCPFlags, seq, ack uint32) {
		write(t, host, tcpFrame(false, port, flags, seq, 8))
		guest.Call(receiveQueue, nil, headerSize+maxFrame)
		guest.Call(transmitQueue, packet(tcpFrame(true, port, tcpACK, 8, ack)), 0)
		read(t, host)
	}
	for port := range uint16(3) {
		exchange(port, tcpSYN|tcpACK, 100, 101)
	}
	exchange(0, tcpFIN|tcpACK, 101, 102)
	exchange(1, tcpRST, 101, 101)
	exchange(2, tcpFIN|tcpACK, 900, 150) // The guest still lacks what came before this FIN.

	guest.Restore(func() virtio.Device {
		var err error
		d, err = Restore(d.State())
		testutil.Check(t, err)
		return d
	})
	host = attach(t, d)
	if got, want := read(t, host), tcpFrame(true, 2, tcpACK, 8, 150); !bytes.Equal(got, want) {
		t.Errorf("probe is\n%x, want\n%x", got, want)
	}
	guest.Submit(transmitQueue, packet(numbered(1)), 0)
	expectNumbered(t, read(t, host), 1)
}

func TestFlowsAreBounded(t *testing.T) {
	table := flows{}
	for port := range uint16(2 * maxFlows) {
		table.received(tcpFrame(false, port, tcpSYN, 1, 0))
	}
	if len(table) != maxFlows {
		t.Errorf("%d flows, want %d", len(table), maxFlows)
	}
	if _, err := Restore(State{Flows: make([]Flow, maxFlows+1)}); err == nil {
		t.Error("an oversized state was restored")
	}
}

func FuzzFlows(f *testing.F) {
	f.Add(tcpFrame(false, 1, tcpSYN|tcpACK, 1, 2), tcpFrame(true, 1, tcpACK, 2, 2))
	f.Fuzz(func(t *testing.T, in, out []byte) {
		table := flows{}
		table.received(in)
		table.sent(out)
		for _, probe := range table.probes() {
			if ip := header.IPv4(probe[ethernetSize:]); !ip.IsChecksumValid() {
				t.Errorf("probe %x has a bad checksum", probe)
			}
		}
	})
}
