package proto

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"github.com/torpor/torpor/internal/base/errwire"
	"github.com/torpor/torpor/internal/vm/workingset"
)

var le = binary.LittleEndian

// maxMessage leaves room for the state of volumes, which names every file in use.
const maxMessage = 128 << 20

// The operations. Each is answered with a Reply.
const (
	// OpDial joins the connection to a vsock port of the guest.
	OpDial = "dial"
	// OpProbe passes a command to the probe guest.
	OpProbe = "probe"
	OpStats = "stats"
	// OpCapture sends pages, through a PageWriter, before its Reply. The caller sends
	// Committed once the snapshot is durable and is the parent of the next, and then waits for the
	// connection to close. Any other end means that the snapshot failed.
	OpCapture = "capture"
	// OpAwaitIdle is answered once the guest may sleep by Request.Idle. Closing the connection ends the wait.
	OpAwaitIdle = "await-idle"
	// OpSleep is an OpCapture that suspends, unless the guest has had anything to do since that answer.
	OpSleep = "sleep"
	// OpAttach is for the keeper. After the Reply, each byte comes with a descriptor: first the network
	// link, then a connection for each call that the guest makes to the host.
	OpAttach = "attach"
	// OpPacks replaces a VM's pack sockets. If its Reply has Linked, the caller may send one byte with the
	// descriptors of all that snapshot's packs, and then gets a second Reply.
	OpPacks = "packs"
)

// LinkVersion is that of the frames on the network link, which package devices/net describes.
const LinkVersion = 1

// Committed is the byte that ends a successful OpCapture.
const Committed = 'C'

// Request begins each connection.
type Request struct {
	Version int      `json:"version"`
	Op      string   `json:"op"`
	Port    uint32   `json:"port,omitempty"`
	Role    Role     `json:"role,omitempty"`
	Probe   []byte   `json:"probe,omitempty"`
	Idle    IdleRule `json:"idle,omitzero"`
	// Link is the LinkVersion of a keeper that attaches, and in the Reply that of the VM's process.
	Link int `json:"link,omitempty"`
	// Suspend keeps the guest paused, and ends the process on Committed.
	Suspend bool `json:"suspend,omitempty"`
}

// Reply answers a Request.
type Reply struct {
	errwire.Report
	// Linked is the snapshot that the VM started from, if it reads any of it through a pack socket.
	Linked string `json:"linked,omitempty"`

	Link   int    `json:"link,omitempty"`
	Answer uint64 `json:"answer,omitempty"`
	Stats  *Stats `json:"stats,omitempty"`
	Saved  *Saved `json:"saved,omitempty"`
	// NoKeeper, in the reply to OpDial, says that the guest has no network until a keeper attaches.
	NoKeeper bool `json:"no_keeper,omitempty"`
}

// Saved is a capture, but for its pages.
type Saved struct {
	Spec       Spec   `json:"spec"`
	Machine    []byte `json:"machine"`
	PauseNanos int64  `json:"pause_ns"`
	// Pages counts the pages that were read for it.
	Pages int64 `json:"pages"`
	// At is when the guest's clocks were read.
	At time.Time `json:"at,omitzero"`
	// WakeAt, after OpSleep, is when the guest must run again. It is zero if it has no timer.
	WakeAt time.Time `json:"wake_at,omitzero"`
	// Use is what the snapshot's working set is made from.
	Use workingset.Use `json:"use,omitzero"`
}

// Stats describes a running machine, and converts to sandbox.Stats. Counts are since its process began.
type Stats struct {
	PortExits uint64 `json:"port_exits"`
	MMIOExits uint64 `json:"mmio_exits"`
	// Faults were served through userfaultfd, and MissingPages have yet to be.
	Faults       int64 `json:"faults"`
	MissingPages int64 `json:"missing_pages"`
	// Clients are using the guest now, and Idle is how long ago it was last used, or seen at work.
	Clients int           `json:"clients"`
	Idle    time.Duration `json:"idle_ns"`
	// Locks is set while the guest holds, or waits for, a lock on a volume.
	Locks bool `json:"locks,omitempty"`
}

// Send writes a message: its length, in four bytes, and its JSON.
func Send(w io.Writer, message any) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	_, err = w.Write(append(le.AppendUint32(make([]byte, 0, 4+len(body)), uint32(len(body))), body...))
	return err
}

// Receive reads a message, and not a byte more.
func Receive(r io.Reader, message any) error {
	var size [4]byte
	if _, err := io.ReadFull(r, size[:]); err != nil {
		return err
	}
	n := le.Uint32(size[:])
	if n > maxMessage {
		return fmt.Errorf("a message has %d bytes, and the limit is %d", n, maxMessage)
	}
	body := make([]byte, n)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	return json.Unmarshal(body, message)
}
