package net

import (
	"encoding/binary"
	"slices"
)

// maxFlows bounds the table. It is above the number of connections that the host's stack allows.
const maxFlows = 1024

const (
	ipSize, tcpSize = 20, 20
	etherTypeIPv4   = 0x0800
	protocolTCP     = 6

	tcpFIN = 1 << 0
	tcpSYN = 1 << 1
	tcpRST = 1 << 2
	tcpACK = 1 << 4
)

var be = binary.BigEndian

// flows are the TCP connections on which the guest may be waiting.
//
// After a fork, a rollback or a restart of the host's stack, that stack has never heard of them,
// and a guest that only reads would wait for ever. The device is saved with the guest, so it does
// know them. On each new link it repeats the guest's last acknowledgement on every one: a stack
// that has the connection ignores a duplicate, and one that has not answers with a reset bearing
// exactly the sequence number that the guest will accept (RFC 9293, section 3.10.7.1).
type flows map[flowID]*Flow

// flowID is the guest's address, the peer's, the guest's port and the peer's.
type flowID [12]byte

// segment is what the table needs of a TCP segment.
type segment struct {
	addrs, header []byte
	flags         byte
	end           uint32 // the sequence number that follows it
}

func parseSegment(frame []byte) (s segment, ok bool) {
	if len(frame) < ethernetSize+ipSize || be.Uint16(frame[12:]) != etherTypeIPv4 {
		return s, false
	}
	ip := frame[ethernetSize:]
	start, total, fragment := int(ip[0]&0xf)*4, int(be.Uint16(ip[2:])), be.Uint16(ip[6:])&0x3fff
	if ip[9] != protocolTCP || fragment != 0 || start < ipSize || total > len(ip) || start+tcpSize > total {
		return s, false
	}
	tcp := ip[start:total]
	payload := len(tcp) - int(tcp[12]>>4)*4
	s = segment{addrs: ip[12:20], header: tcp, flags: tcp[13], end: be.Uint32(tcp[4:]) + uint32(payload)}
	if s.flags&(tcpSYN|tcpFIN) != 0 {
		s.end++
	}
	return s, payload >= 0
}

// received notes a frame that the guest was given. Only these open a flow,
// so the guest cannot fill the table with connections that do not exist.
func (t flows) received(frame []byte) {
	s, ok := parseSegment(frame)
	if !ok {
		return
	}
	var id flowID
	copy(id[0:], s.addrs[4:])
	copy(id[4:], s.addrs[:4])
	copy(id[8:], s.header[2:4])
	copy(id[10:], s.header[:2])
	switch f := t[id]; {
	case s.flags&tcpRST != 0:
		delete(t, id)
	case s.flags&tcpSYN != 0 && f == nil:
		for other := range t {
			if len(t) < maxFlows {
				break
			}
			delete(t, other)
		}
		t[id] = &Flow{}
	case s.flags&tcpFIN != 0 && f != nil:
		f.Closing, f.End = true, s.end
	}
}

// sent notes a frame from the guest.
func (t flows) sent(frame []byte) {
	s, ok := parseSegment(frame)
	if !ok {
		return
	}
	var id flowID
	copy(id[0:], s.addrs)
	copy(id[8:], s.header[:4])
	switch f, ack := t[id], be.Uint32(s.header[8:]); {
	case f == nil:
	case s.flags&tcpRST != 0, f.Closing && ack == f.End:
		delete(t, id)
	case s.flags&tcpACK != 0:
		copy(f.Link[:], frame)
		f.Open, f.Seq, f.Ack, f.Window = true, s.end, ack, be.Uint16(s.header[14:])
	}
}

// probes returns a bare acknowledgement for each open flow.
func (t flows) probes() [][]byte {
	var frames [][]byte
	for id, f := range t {
		if !f.Open {
			continue
		}
		ip := slices.Concat([]byte{0x45, 0, 0, ipSize + tcpSize, 0, 0, 0x40, 0, 64, protocolTCP, 0, 0}, id[:8])
		be.PutUint16(ip[10:], checksum(ip))
		tcp := be.AppendUint32(be.AppendUint32(slices.Clone(id[8:]), f.Seq), f.Ack)
		tcp = append(be.AppendUint16(append(tcp, tcpSize/4<<4, tcpACK), f.Window), 0, 0, 0, 0)
		be.PutUint16(tcp[16:], checksum(slices.Concat(id[:8], []byte{0, protocolTCP, 0, tcpSize}, tcp)))
		frames = append(frames, slices.Concat(f.Link[:], ip, tcp))
	}
	return frames
}

// checksum is that of RFC 1071, for a short, even number of bytes.
func checksum(data []byte) uint16 {
	var sum uint32
	for word := range slices.Chunk(data, 2) {
		sum += uint32(be.Uint16(word))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}
