package net

import (
	"encoding/binary"
	"slices"
)

const (
	ipSize, tcpSize = 20, 20
	etherTypeIPv4   = 0x0800
	protocolTCP     = 6
	tcpChecksum     = 16 // its offset in the header

	tcpFIN = 1 << 0
	tcpSYN = 1 << 1
	tcpRST = 1 << 2
	tcpPSH = 1 << 3
	tcpACK = 1 << 4
)

var be = binary.BigEndian

// segment is a TCP segment, which lies in a frame.
type segment struct {
	addrs     []byte
	tcp       []byte // the header, and then the data
	flags     byte
	end       uint32 // the sequence number that follows it
	frameSize int    // up to its last byte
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
	s = segment{addrs: ip[12:20], tcp: ip[start:total], flags: ip[start+13], frameSize: ethernetSize + total}
	if s.headerSize() < tcpSize || s.headerSize() > len(s.tcp) {
		return s, false
	}
	s.end = be.Uint32(s.tcp[4:]) + uint32(len(s.data()))
	if s.flags&(tcpSYN|tcpFIN) != 0 {
		s.end++
	}
	return s, true
}

func (s segment) headerSize() int { return int(s.tcp[12]>>4) * 4 }

func (s segment) data() []byte { return s.tcp[s.headerSize():] }

// start returns the segment's offset in its frame.
func (s segment) start() int { return s.frameSize - len(s.tcp) }

// offload leaves it to the guest to finish the checksum, and to cut the segment if it
// should forward it. It returns the struct virtio_net_hdr_v1 that says so.
func (s segment) offload(segmentSize int) (header [headerSize]byte) {
	const needsChecksum, gsoTCPv4 = 1, 1
	le := binary.LittleEndian
	be.PutUint16(s.tcp[tcpChecksum:], pseudoHeaderSum(s.addrs, len(s.tcp)))
	header[0] = needsChecksum
	le.PutUint16(header[6:], uint16(s.start()))
	le.PutUint16(header[8:], tcpChecksum)
	if segmentSize > 0 {
		header[1] = gsoTCPv4
		le.PutUint16(header[2:], uint16(s.start()+s.headerSize()))
		le.PutUint16(header[4:], uint16(segmentSize))
	}
	return header
}

// cut returns a new frame, with n bytes of the segment's data from off on.
func (s segment) cut(frame []byte, off, n int) []byte {
	piece := slices.Concat(frame[:s.start()+s.headerSize()], s.data()[off:][:n])
	ip, tcp := piece[ethernetSize:s.start()], piece[s.start():]
	be.PutUint32(tcp[4:], be.Uint32(tcp[4:])+uint32(off))
	if off+n < len(s.data()) {
		tcp[13] &^= tcpFIN | tcpPSH
	}
	seal(ip, tcp)
	return piece
}

// seal fills in the length and the checksums of a TCP segment and its IP header.
func seal(ip, tcp []byte) {
	be.PutUint16(ip[2:], uint16(len(ip)+len(tcp)))
	be.PutUint16(ip[10:], 0)
	be.PutUint16(ip[10:], ^sum(0, ip))
	be.PutUint16(tcp[tcpChecksum:], pseudoHeaderSum(ip[12:20], len(tcp)))
	be.PutUint16(tcp[tcpChecksum:], ^sum(0, tcp))
}

func pseudoHeaderSum(addrs []byte, length int) uint16 { return sum(uint64(protocolTCP+length), addrs) }

// sum adds data to total as RFC 1071 does.
func sum(total uint64, data []byte) uint16 {
	for ; len(data) >= 4; data = data[4:] {
		total += uint64(be.Uint32(data))
	}
	var last [4]byte
	copy(last[:], data)
	for total += uint64(be.Uint32(last[:])); total > 0xffff; {
		total = total>>16 + total&0xffff
	}
	return uint16(total)
}
