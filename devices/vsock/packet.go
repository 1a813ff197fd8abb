package vsock

import "encoding/binary"

const (
	hostCID  = 2
	guestCID = 3

	headerSize = 44
	typeStream = 1

	opRequest       = 1
	opResponse      = 2
	opReset         = 3
	opShutdown      = 4
	opData          = 5
	opCreditUpdate  = 6
	opCreditRequest = 7

	shutdownReceive = 1
	shutdownSend    = 2
	shutdownBoth    = shutdownReceive | shutdownSend
)

// ports names a connection.
type ports struct{ host, guest uint32 }

// header is struct virtio_vsock_hdr, without the two addresses, which never change.
type header struct {
	ports
	length            uint32
	kind, op          uint16
	flags             uint32
	window, forwarded uint32 // buf_alloc and fwd_cnt
}

// decode reads a header from the guest, and reports whether it is addressed from there to here.
func decode(b *[headerSize]byte) (header, bool) {
	le := binary.LittleEndian
	return header{
		ports:  ports{guest: le.Uint32(b[16:]), host: le.Uint32(b[20:])},
		length: le.Uint32(b[24:]), kind: le.Uint16(b[28:]), op: le.Uint16(b[30:]), flags: le.Uint32(b[32:]),
		window: le.Uint32(b[36:]), forwarded: le.Uint32(b[40:]),
	}, le.Uint64(b[0:]) == guestCID && le.Uint64(b[8:]) == hostCID
}

// encode writes a header for the guest.
func (h header) encode(b *[headerSize]byte) {
	le := binary.LittleEndian
	le.PutUint64(b[0:], hostCID)
	le.PutUint64(b[8:], guestCID)
	le.PutUint32(b[16:], h.host)
	le.PutUint32(b[20:], h.guest)
	le.PutUint32(b[24:], h.length)
	le.PutUint16(b[28:], typeStream)
	le.PutUint16(b[30:], h.op)
	le.PutUint32(b[32:], h.flags)
	le.PutUint32(b[36:], h.window)
	le.PutUint32(b[40:], h.forwarded)
}
