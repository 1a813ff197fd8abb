package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/errwire"
	"github.com/torpor/torpor/internal/vm/proto"
)

// dialTimeout bounds the wait for a guest that has stopped taking connections.
const dialTimeout = 10 * time.Minute

type server struct {
	machine     *Machine
	files       proto.Files
	console     *console
	suspended   chan error
	calls       chan io.ReadWriteCloser // from the guest, waiting for a keeper
	keepers     atomic.Int32            // that are attached
	packsMu     sync.Mutex              // held while files.Packs may change
	activity    *activity
	sleepPermit atomic.Pointer[sleepPermit] // the last finding that the guest may sleep
}

// listen works on bare descriptors. Package net would add to the size and the start-up of every VM's process.
func (s *server) listen(listener *os.File) {
	raw, err := listener.SyscallConn()
	if err == nil {
		err = raw.Read(func(fd uintptr) bool {
			for {
				switch conn, _, err := unix.Accept4(int(fd), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC); err {
				case nil:
					go s.handle(os.NewFile(uintptr(conn), "client"))
				case unix.EAGAIN:
					return false
				default: // most likely out of descriptors, for now
					s.console.warn(fmt.Errorf("accept a client: %w", err))
					time.Sleep(100 * time.Millisecond)
				}
			}
		})
	}
	s.machine.Fail(err)
}

func (s *server) handle(conn *os.File) {
	defer conn.Close()
	var request proto.Request
	if proto.Receive(conn, &request) != nil {
		return
	}
	var err error
	switch {
	case request.Version != proto.Version:
		err = fmt.Errorf("this sandbox's process speaks protocol %d, not %d: suspend it with the release that started it", proto.Version, request.Version)
	case request.Op == proto.OpDial:
		err = s.dial(conn, request.Port, request.Role)
	case request.Op == proto.OpProbe:
		err = s.probe(conn, request.Probe)
	case request.Op == proto.OpStats:
		err = proto.Send(conn, proto.Reply{Stats: s.stats()})
	case request.Op == proto.OpCapture:
		err = s.capture(conn, request.Suspend, func(*proto.Saved) error { return nil })
	case request.Op == proto.OpAwaitIdle:
		err = s.awaitIdle(conn, request.Idle)
	case request.Op == proto.OpSleep:
		err = s.sleep(conn)
	case request.Op == proto.OpAttach:
		err = s.attach(conn, request.Link)
	case request.Op == proto.OpPacks:
		err = s.replacePacks(conn)
	default:
		err = fmt.Errorf("this sandbox's process has no operation %q", request.Op)
	}
	// When the guest has ended, the client learns why from the status file once this process is gone.
	if err != nil && s.machine.Err() == nil {
		_ = proto.Send(conn, proto.Reply{Report: errwire.Describe(err)})
	}
}

func (s *server) stats() *proto.Stats {
	stats := s.machine.Stats()
	s.activity.describe(&stats)
	return &stats
}

func (s *server) probe(conn *os.File, command []byte) error {
	defer s.activity.connect(proto.Client)()
	answer, err := s.machine.Probe(context.Background(), command)
	if err != nil {
		return err
	}
	return proto.Send(conn, proto.Reply{Answer: answer})
}

func (s *server) dial(conn *os.File, port uint32, role proto.Role) error {
	defer s.activity.connect(role)()
	ctx, cancel := context.WithTimeout(context.Background(), dialTimeout)
	defer cancel()
	guest, err := s.machine.Dial(ctx, port)
	if err != nil {
		return fmt.Errorf("reach port %d of the guest: %w", port, err)
	}
	if proto.Send(conn, proto.Reply{NoKeeper: s.keepers.Load() == 0}) != nil {
		return guest.Close()
	}
	if role == proto.Client {
		join(conn, guest)
	} else {
		join(&followerConn{conn, s.activity, role == proto.Rejoiner}, &followerConn{guest, s.activity, role == proto.Rejoiner})
	}
	return nil
}

// capture calls approve, which may still refuse, once the guest has been paused and its pages sent.
func (s *server) capture(conn *os.File, suspend bool, approve func(*proto.Saved) error) error {
	defer s.activity.excludeOwnCPU()
	pages, replied := proto.NewPageWriter(conn), false
	err := s.machine.Capture(pages, suspend, func(saved *proto.Saved) error {
		if err := approve(saved); err != nil {
			return err
		}
		replied = true
		if err := errors.Join(pages.Close(), proto.Send(conn, proto.Reply{Saved: saved})); err != nil {
			return err
		}
		var verdict [1]byte
		if n, _ := conn.Read(verdict[:]); n == 0 || verdict[0] != proto.Committed {
			return errors.New("the snapshot was not committed")
		}
		return nil
	})
	if err == nil && suspend {
		// The snapshot holds all that the layer did. An empty layer is what makes the sandbox suspended.
		s.suspended <- errors.Join(s.files.Disk.Truncate(0), s.files.Disk.Sync())
		select {} // the connection closes with the process
	}
	go debug.FreeOSMemory()
	if err != nil && !replied {
		return errors.Join(err, pages.Close())
	}
	return nil
}
