package host

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/devices/vsock"
	"github.com/torpor/torpor/guest/wire"
	"github.com/torpor/torpor/internal/base/unixsock"
	"github.com/torpor/torpor/internal/vm/proto"
)

// maxWaitingCalls bounds the guest's calls that wait for a keeper to attach.
const maxWaitingCalls = 16

func (s *server) acceptCall(port uint32, conn *vsock.Conn) bool {
	// Any user of the guest can open a vsock socket, and only its root may speak for it.
	if port != wire.HostPort || conn.GuestPort() > wire.LastPrivilegedPort {
		return false
	}
	select {
	case s.calls <- conn:
		return true
	default:
		return false
	}
}

// attach gives a keeper the network link, and then the guest's calls until the keeper leaves.
func (s *server) attach(keeper *os.File, version int) error {
	if version != proto.LinkVersion {
		s.console.warn(errors.New("the keeper is of another release, so the network may fail: suspend all sandboxes, and let it exit"))
	}
	if err := proto.Send(keeper, proto.Reply{Link: proto.LinkVersion}); err != nil {
		return err
	}
	s.keepers.Add(1)
	defer s.keepers.Add(-1)
	link, err := sendSocketPair(keeper, unix.SOCK_SEQPACKET)
	if err == nil {
		err = s.machine.Link(link)
	}
	left := make(chan struct{})
	go func() {
		defer close(left)
		_, _ = keeper.Read(make([]byte, 1))
	}()
	for err == nil {
		select {
		case <-left:
			return nil
		case call := <-s.calls:
			err = s.passCall(keeper, call)
		}
	}
	s.console.warn(err)
	return nil
}

func (s *server) passCall(keeper *os.File, call io.ReadWriteCloser) error {
	socket, err := sendSocketPair(keeper, unix.SOCK_STREAM)
	if err != nil {
		_ = call.Close()
		return err
	}
	leave := s.activity.connect(proto.Client) // The guest waits for the answer.
	go func() {
		defer leave()
		join(socket, call)
	}()
	return nil
}

// sendSocketPair makes a pair of sockets, sends one over conn and returns the other.
func sendSocketPair(conn *os.File, kind int) (*os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(pair[1])
	if err := unixsock.Send(conn, []byte{0}, pair[1]); err != nil {
		unix.Close(pair[0])
		return nil, err
	}
	return os.NewFile(uintptr(pair[0]), "keeper"), nil
}
