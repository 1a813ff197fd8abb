package host

import (
	"io"

	"github.com/torpor/torpor/guest/wire"
)

// join copies both ways, and closes both when either side has finished: no protocol here half-closes.
func join(socket, guest io.ReadWriteCloser) {
	go func() {
		relay(guest, socket)
		_ = guest.Close()
	}()
	relay(socket, guest)
	_ = guest.Close()
	_ = socket.Close()
}

// relay copies until either side ends. Most connections carry a few dozen bytes, so its buffer starts
// small. It grows for a stream, since each write costs the guest an interrupt.
func relay(to io.Writer, from io.Reader) {
	buffer := make([]byte, 1<<10)
	for {
		n, err := from.Read(buffer)
		if n > 0 {
			if _, err := to.Write(buffer[:n]); err != nil {
				return
			}
		}
		if err != nil {
			return
		}
		if n == len(buffer) && n < wire.MaxData {
			buffer = make([]byte, 16*n)
		}
	}
}
