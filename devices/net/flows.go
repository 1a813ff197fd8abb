package net

import "slices"

// maxFlows bounds the table. It is above the number of connections that the host's stack allows.
const maxFlows = 1024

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
	copy(id[8:], s.tcp[2:4])
	copy(id[10:], s.tcp[:2])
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
	copy(id[8:], s.tcp[:4])
	switch f, ack := t[id], be.Uint32(s.tcp[8:]); {
	case f == nil:
	case s.flags&tcpRST != 0, f.Closing && ack == f.End:
		delete(t, id)
	case s.flags&tcpACK != 0:
		copy(f.Link[:], frame)
		f.Open, f.Seq, f.Ack, f.Window = true, s.end, ack, be.Uint16(s.tcp[14:])
	}
}

// probes returns a bare acknowledgement for each open flow.
func (t flows) probes() [][]byte {
	var frames [][]byte
	for id, f := range t {
		if !f.Open {
			continue
		}
		ip := slices.Concat([]byte{0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, protocolTCP, 0, 0}, id[:8])
		tcp := be.AppendUint32(be.AppendUint32(slices.Clone(id[8:]), f.Seq), f.Ack)
		tcp = append(be.AppendUint16(append(tcp, tcpSize/4<<4, tcpACK), f.Window), 0, 0, 0, 0)
		seal(ip, tcp)
		frames = append(frames, slices.Concat(f.Link[:], ip, tcp))
	}
	return frames
}
