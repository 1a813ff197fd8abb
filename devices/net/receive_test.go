package net

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/torpor/torpor/devices/internal/virtiotest"
	"github.com/torpor/torpor/devices/virtio"
)

const testSegmentSize = 1400

// longFrame returns a frame as the stack sends it, and its data.
func longFrame(size int) (frame, data []byte) {
	data = make([]byte, size)
	rand.NewChaCha8([32]byte{}).Read(data)
	frame = append(tcpFrame(false, 1, tcpACK|tcpPSH|tcpFIN, 1000, 8), data...)
	ip := header.IPv4(frame[ethernetSize:])
	ip.SetTotalLength(uint16(len(ip)))
	ip.SetChecksum(0)
	ip.SetChecksum(^ip.CalculateChecksum())
	return be.AppendUint16(frame, testSegmentSize), data
}

func hasValidChecksum(tcp header.TCP) bool {
	return tcp.IsChecksumValid(peerAddr, guestAddr, checksum.Checksum(tcp.Payload(), 0), uint16(len(tcp.Payload())))
}

func TestLongSegmentWaitsForEnoughBuffersAndFillsThem(t *testing.T) {
	const bufferSize, buffers = 1536, 40
	d := New()
	guest, host := virtiotest.New(t, d), attach(t, d)
	frame, data := longFrame(60001)
	write(t, host, frame)
	for range buffers - 1 {
		guest.Submit(receiveQueue, nil, bufferSize)
	}
	guest.Call(transmitQueue, packet(numbered(1)), 0) // The device has looked at both queues by now.
	if _, ok := guest.Poll(receiveQueue); ok {
		t.Fatal("a buffer came back before there was room for the whole frame")
	}
	guest.Submit(receiveQueue, nil, bufferSize)
	var got []byte
	for range buffers {
		got = append(got, guest.Wait(receiveQueue)...)
	}
	type netHeader struct {
		Flags, Kind                                                     uint8
		HeaderSize, SegmentSize, ChecksumStart, ChecksumOffset, Buffers uint16
	}
	var fields netHeader
	binary.Decode(got, binary.LittleEndian, &fields)
	if want := (netHeader{1, 1, 54, testSegmentSize, 34, 16, buffers}); fields != want {
		t.Errorf("header %+v, want %+v", fields, want)
	}
	tcp := header.TCP(got[headerSize+ethernetSize+ipSize:])
	tcp.SetChecksum(^checksum.Checksum(tcp, 0)) // as the header asks
	if !bytes.Equal(tcp.Payload(), data) || !hasValidChecksum(tcp) {
		t.Errorf("got %d bytes of %d, checksum valid: %v", len(tcp.Payload()), len(data), hasValidChecksum(tcp))
	}
}

func TestLongSegmentIsDroppedIfTheBuffersAreAllTiny(t *testing.T) {
	d := New()
	guest, host := virtiotest.New(t, d), attach(t, d)
	frame, _ := longFrame(60001)
	write(t, host, frame)
	write(t, host, numbered(1))
	for range virtio.MaxQueueSize / 2 {
		guest.Submit(receiveQueue, nil, 100)
	}
	for range virtio.MaxQueueSize / 2 {
		if got := guest.Wait(receiveQueue); len(got) != 0 {
			t.Fatalf("a buffer got %d bytes", len(got))
		}
	}
	expectNumbered(t, guest.Call(receiveQueue, nil, 1536)[headerSize:], 1)
}

func TestLongSegmentIsCutForAGuestWithoutOffloads(t *testing.T) {
	d := New()
	guest, host := virtiotest.NewAccepting(t, d, featureMAC), attach(t, d)
	frame, data := longFrame(10*testSegmentSize + 3)
	write(t, host, frame)
	seq := uint32(1000)
	for want := range slices.Chunk(data, testSegmentSize) {
		got := guest.Call(receiveQueue, nil, headerSize+1514)
		ip := header.IPv4(got[headerSize+ethernetSize:])
		tcp, flags := header.TCP(ip.Payload()), header.TCPFlags(tcpACK)
		if len(want) < testSegmentSize {
			flags |= tcpPSH | tcpFIN
		}
		if got[0] != 0 || got[1] != 0 || !ip.IsChecksumValid() || !hasValidChecksum(tcp) ||
			tcp.SequenceNumber() != seq || tcp.Flags() != flags || !bytes.Equal(tcp.Payload(), want) {
			t.Fatalf("the segment at %d begins %.70x", seq, got)
		}
		seq += testSegmentSize
	}
}

func FuzzArrival(f *testing.F) {
	frame, _ := longFrame(100)
	f.Add(frame, uint16(30))
	f.Fuzz(func(t *testing.T, frame []byte, segmentSize uint16) {
		whole, isTCP := parseSegment(frame)
		var data []byte
		for a := (arrival{frame: frame, segmentSize: int(segmentSize)}); a.frame != nil && isTCP; {
			var piece []byte
			_, piece, a = a.next(false)
			s, _ := parseSegment(piece)
			data = append(data, s.data()...)
		}
		if isTCP && !bytes.Equal(data, whole.data()) {
			t.Errorf("the pieces hold %x, want %x", data, whole.data())
		}
	})
}
