package net

// Payloads returns how many frames, in either direction, have carried a program's data or changed a connection's state.
func (d *Device) Payloads() uint64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.payloads
}

// count adds a frame to payloads, if it has one. The caller holds mu.
func (d *Device) count(frame []byte) {
	if hasPayload(frame) {
		d.payloads++
	}
}

// hasPayload reports whether a frame matters to a program. Those that do not are ARP,
// acknowledgements, keep-alives and window probes. The last two may repeat one byte, without PSH.
func hasPayload(frame []byte) bool {
	if s, isTCP := parseSegment(frame); isTCP {
		return s.flags != tcpACK || s.end-be.Uint32(s.tcp[4:]) > 1
	}
	return len(frame) >= ethernetSize && be.Uint16(frame[12:]) == etherTypeIPv4
}
