package keeper

import (
	"errors"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/torpor/torpor/internal/base/connlog"
	"github.com/torpor/torpor/internal/base/egress"
	"github.com/torpor/torpor/internal/base/secret"
	"github.com/torpor/torpor/internal/keeper/authority"
	"github.com/torpor/torpor/internal/keeper/network"
	"github.com/torpor/torpor/internal/vm/client"
	"github.com/torpor/torpor/sandbox"
)

// settlePause is the wait for a process that is starting or exiting.
const settlePause = 2 * time.Millisecond

// stackTimeout is how long the network stack may take to read the last frames of a process that has ended.
const stackTimeout = 30 * time.Second

// errChanged says that a sandbox changed while it was being looked at.
var errChanged = errors.New("the sandbox is changing")

// A guest is what the keeper holds for one sandbox.
type guest struct {
	keeper *keeper
	name   string
	users  int // under keeper.mu
	// waking is set during a wake, and serving while frames flow.
	waking, serving atomic.Bool

	mu          sync.Mutex // for the fields below it
	id          string
	epoch       int
	network     *network.Network // nil if nothing is held
	connections *connlog.Log     // of network
	link        *link            // nil while there is no process
}

// A link is the keeper's connection to one VM process.
type link struct {
	*client.Attachment
	pid  int
	done chan struct{} // closed once the last of its frames has been read
}

// needsKeeper reports whether a sandbox needs a keeper even if it has no connections.
func needsKeeper(info sandbox.Info) bool {
	return !info.Probe && (info.State == sandbox.Running || len(info.Ports) > 0)
}

func (g *guest) lookUp() (*sandbox.Sandbox, sandbox.Info, error) {
	s, err := g.keeper.Home.Get(g.name)
	if err != nil {
		return nil, sandbox.Info{}, err
	}
	info, err := s.Info()
	return s, info, err
}

func (g *guest) sync() error {
	for g.keeper.ctx.Err() == nil {
		switch err := g.syncOnce(); {
		case errors.Is(err, sandbox.ErrNotFound):
			g.keeper.scheduler.track(g.name, nil, sandbox.Info{})
			g.release()
			return nil
		case errors.Is(err, errChanged), errors.Is(err, client.ErrGone):
			time.Sleep(settlePause)
		default:
			return err
		}
	}
	return g.keeper.ctx.Err()
}

func (g *guest) syncOnce() error {
	s, info, err := g.lookUp()
	if err != nil {
		if !errors.Is(err, sandbox.ErrNotFound) {
			g.keeper.retryAfter(err, g.name)
		}
		return err
	}
	defer g.keeper.scheduler.track(g.name, s, info) // It may sleep only once its link is up.
	if info.ID != g.id {
		g.release()
	}
	if g.link != nil && (g.link.pid != info.PID || g.link.ended()) {
		g.detach()
	}
	if g.network != nil && (info.Epoch != g.epoch || info.State == sandbox.Crashed) {
		g.network.Reset()
	}
	g.id, g.epoch = info.ID, info.Epoch
	if g.network == nil && !needsKeeper(info) {
		return nil
	}
	if g.network == nil {
		g.open()
	}
	failed := g.setAccess(info)
	if info.State == sandbox.Running && g.link == nil {
		if err := g.attach(s, info); err != nil {
			return err
		}
	}
	// Last, so that a port in use costs the guest nothing else.
	failed = errors.Join(failed, g.publish(info.Ports))
	g.flushConnections()
	if needsKeeper(info) {
		return failed
	}
	if g.network.Holds() {
		return errors.Join(failed, g.keeper.syncConnected())
	}
	g.release()
	return failed
}

func (g *guest) open() {
	k := g.keeper
	if err := k.markConnected(g.name); err != nil { // as on a full disk, where the guest still needs its network
		k.Log.Error("cannot note that a sandbox has a network", "sandbox", g.name, "error", err)
	}
	g.connections = connlog.Open(k.Home.Dir(), g.id)
	g.network = network.New(network.Config{
		Host: k.Host, Stack: k.Stack, Proxy: k.Proxy, Connections: g.connections, Log: k.Log.With("sandbox", g.name),
		Wake: g.wake, Quiet: g.onQuiet,
	})
}

func (g *guest) dir() string { return filepath.Join(g.keeper.Home.Dir(), "sandboxes", g.name) }

// setAccess gives the guest its policy and its secrets. It goes without whichever cannot be read.
func (g *guest) setAccess(info sandbox.Info) error {
	policy, err := egress.Parse(info.Egress)
	access := network.Access{Policy: policy}
	if len(info.Secrets) > 0 {
		secrets, readErr := secret.Read(g.dir())
		issuer, openErr := authority.Open(g.keeper.Home.Dir())
		if err = errors.Join(err, readErr, openErr); err == nil {
			access.Secrets, access.Authority = secrets, issuer
		}
	}
	g.network.SetAccess(access)
	return err
}

func (g *guest) publish(texts []string) error {
	ports := make([]egress.Port, len(texts))
	for i, text := range texts {
		var err error
		if ports[i], err = egress.ParsePort(text); err != nil {
			return err
		}
	}
	return g.network.Publish(ports...)
}

func (g *guest) flushConnections() {
	if err := g.connections.Flush(); err != nil {
		g.keeper.Log.Error("cannot write the log of connections", "sandbox", g.name, "error", err)
	}
}

func (g *guest) attach(s *sandbox.Sandbox, info sandbox.Info) error {
	k := g.keeper
	attachment, err := client.Dir(g.dir()).Attach(k.ctx)
	if err != nil {
		return err
	}
	if attachment.OtherRelease {
		k.Log.Error("a sandbox was started by another release, and its network fails until it is suspended and resumed", "sandbox", g.name)
	}
	l := &link{Attachment: attachment, pid: info.PID, done: make(chan struct{})}
	// The process that answered may be a later one, whose guest must not get this one's connections or policy.
	if now, err := s.Info(); err != nil || now.PID != info.PID || now.PID == 0 || now.Epoch != info.Epoch {
		l.Link.Close()
		l.Close()
		return errChanged
	}
	g.link = l
	g.serving.Store(true)
	go k.serveCalls(attachment, s, info)
	go func(n *network.Network) {
		missed := n.Serve(l.Link)
		g.serving.Store(false)
		close(l.done)
		if missed {
			g.wake()
		}
		k.syncLater(g.name)
	}(g.network)
	return nil
}

func (l *link) ended() bool {
	select {
	case <-l.done:
		return true
	default:
		return false
	}
}

// detach closes the link to a process that has ended. It first waits until the last frames have been
// read, since one of them may be a request whose answer must wake the guest.
func (g *guest) detach() {
	hung := time.AfterFunc(stackTimeout, g.keeper.Stack.Kill)
	<-g.link.done
	hung.Stop()
	g.link.Close()
	g.link = nil
}

func (g *guest) release() {
	if g.network != nil {
		if g.keeper.ctx.Err() == nil || !g.network.Holds() {
			g.keeper.unmarkConnected(g.name)
		}
		g.network.Close() // It ends the link too.
		g.network = nil
		g.flushConnections()
	}
	if g.link != nil {
		g.detach()
	}
}

// onQuiet is called when the last connection has ended. If the guest is asleep, its network can be released.
func (g *guest) onQuiet() {
	if !g.serving.Load() {
		g.keeper.syncLater(g.name)
	}
}

// wake resumes a suspended sandbox. If that fails, TCP's next retransmission calls it again.
func (g *guest) wake() {
	if g.waking.Swap(true) {
		return
	}
	k := g.keeper
	k.spawn(func() {
		defer g.waking.Store(false)
		// This waits out a process that is still ending. The wake is made with
		// no lock held, since it asks the keeper to sync.
		_ = k.sync(g.name) // Whatever failed is tried again, and reported, by that sync.
		s, err := k.Home.Get(g.name)
		if err == nil {
			err = s.WakeFor(k.ctx, sandbox.WokenByNetwork)
		}
		if err != nil && !errors.Is(err, sandbox.ErrNotFound) {
			k.Log.Error("cannot wake a sandbox", "sandbox", g.name, "error", err)
		}
	})
}
