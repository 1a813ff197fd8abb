package net

import (
	"encoding/binary"
	"errors"

	"github.com/torpor/torpor/devices/virtio"
)

// An arrival is a frame from the link, or what the guest has yet to be given of it.
type arrival struct {
	frame []byte
	// segmentSize is the most data that a TCP segment may hold on the guest's network. It is 0 if the frame needs no cutting.
	segmentSize int
	given       int // bytes of data
}

func (d *Device) receive(q *virtio.Queue) error {
	for {
		if d.arrived.frame == nil {
			if ok, err := d.readFrame(q); !ok {
				return err
			}
		}
		header, frame, rest := d.arrived.next(q.Negotiated(featuresLargeReceive))
		room := 0 // that of any one chain
		if q.Negotiated(featureMergeBuffers) {
			room = headerSize + len(frame)
		}
		chains, err := q.PopRoom(room)
		if chains == nil {
			return err
		}
		// Buffers that are too small go back empty, which a driver counts as a lost frame.
		if fits(chains, frame) {
			if err := fill(chains, header, frame); err != nil {
				return err
			}
			d.flows.received(frame)
			d.count(frame)
		}
		if err := q.Push(chains...); err != nil {
			return err
		}
		d.arrived = rest
	}
}

// readFrame takes a frame from the link if the guest has a buffer. So only TCP's data, which
// is sent again if a sleep loses it, can be left waiting in the device.
func (d *Device) readFrame(q *virtio.Queue) (ok bool, err error) {
	if d.link == nil {
		return false, nil
	}
	if chain, err := q.Pop(); chain == nil {
		return false, err
	}
	q.Unpop()
	if d.incoming == nil {
		d.incoming = make([]byte, maxFrame+trailerSize)
	}
	n, err := d.link.receive(d.incoming, d.kick)
	if err != nil {
		if !errors.Is(err, errNotReady) {
			d.detach()
		}
		return false, nil
	}
	d.arrived = arrival{frame: d.incoming[:n]}
	if s, isTCP := parseSegment(d.arrived.frame); isTCP && n == s.frameSize+trailerSize {
		d.arrived = arrival{frame: d.incoming[:s.frameSize], segmentSize: int(be.Uint16(d.incoming[s.frameSize:]))}
	}
	return true, nil
}

// next returns a frame for the guest, with its header, and what is then left.
func (a arrival) next(offload bool) (header [headerSize]byte, frame []byte, rest arrival) {
	s, isTCP := parseSegment(a.frame)
	if !isTCP {
		return header, a.frame, arrival{}
	}
	if offload {
		return s.offload(a.segmentSize), a.frame, arrival{}
	}
	size := len(s.data()) - a.given
	if a.segmentSize > 0 && size > a.segmentSize {
		size, rest = a.segmentSize, a
		rest.given += size
	}
	return header, s.cut(a.frame, a.given, size), rest
}

func fits(chains []*virtio.Chain, frame []byte) bool {
	room := 0
	for _, chain := range chains {
		room += chain.Writable()
	}
	return room >= headerSize+len(frame) && chains[0].Writable() >= headerSize
}

func fill(chains []*virtio.Chain, header [headerSize]byte, frame []byte) error {
	binary.LittleEndian.PutUint16(header[headerNumBuffers:], uint16(len(chains)))
	if _, err := chains[0].Write(header[:]); err != nil {
		return err
	}
	for _, chain := range chains {
		n, err := chain.Write(frame[:min(len(frame), chain.Writable())])
		if err != nil {
			return err
		}
		frame = frame[n:]
	}
	return nil
}
