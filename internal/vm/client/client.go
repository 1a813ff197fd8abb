package client

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/unixsock"
	"github.com/torpor/torpor/internal/vm/proto"
	"github.com/torpor/torpor/memmap/bitmap"
	"github.com/torpor/torpor/snapshot"
)

// ErrGone is returned when there is no process, or it ended before it had answered. Status says why.
var ErrGone = errors.New("the VM's process is gone")

// call is a connection on which a request has been sent. Its context governs it until detach.
type call struct {
	*net.UnixConn
	ctx    context.Context
	detach func() bool
}

func (d Dir) call(ctx context.Context, request proto.Request) (*call, error) {
	c := &call{ctx: ctx}
	if err := unixsock.WithShortPath(d.path(socketFile), func(path string) (err error) {
		c.UnixConn, err = net.DialUnix("unix", nil, &net.UnixAddr{Name: path})
		return err
	}); err != nil {
		return nil, c.explain(err)
	}
	expired := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(expired)
		_ = c.SetDeadline(time.Unix(1, 0))
	})
	c.detach = sync.OnceValue(func() bool {
		stopped := stop()
		if !stopped {
			<-expired // or it could overrule a deadline that the caller sets next
		}
		return stopped
	})
	request.Version = proto.Version
	if err := proto.Send(c, request); err != nil {
		c.close()
		return nil, c.explain(err)
	}
	return c, nil
}

func (c *call) close() {
	c.detach()
	_ = c.Close()
}

// explain replaces a connection's error with the context's, or with ErrGone, if that is what caused it.
func (c *call) explain(err error) error {
	if c.ctx.Err() != nil {
		return c.ctx.Err()
	}
	for _, gone := range []error{io.EOF, io.ErrUnexpectedEOF, unix.ENOENT, unix.ECONNREFUSED, unix.ECONNRESET, unix.EPIPE} {
		if errors.Is(err, gone) {
			return ErrGone
		}
	}
	return err
}

func (c *call) reply(r io.Reader) (reply proto.Reply, err error) {
	if err := proto.Receive(r, &reply); err != nil {
		return reply, c.explain(err)
	}
	return reply, reply.Err()
}

// open sends a request, and returns its reply and the connection, which ctx no longer governs.
func (d Dir) open(ctx context.Context, request proto.Request) (*net.UnixConn, proto.Reply, error) {
	c, err := d.call(ctx, request)
	if err != nil {
		return nil, proto.Reply{}, err
	}
	reply, err := c.reply(c)
	if err == nil && !c.detach() {
		err = ctx.Err()
	}
	if err != nil {
		c.close()
		return nil, reply, err
	}
	return c.UnixConn, reply, nil
}

func (d Dir) roundTrip(ctx context.Context, request proto.Request) (proto.Reply, error) {
	conn, reply, err := d.open(ctx, request)
	if err != nil {
		return reply, err
	}
	return reply, conn.Close()
}

// Dial connects to a vsock port of the guest, and reports whether the VM lacks a keeper.
func (d Dir) Dial(ctx context.Context, port uint32, role proto.Role) (_ *net.UnixConn, noKeeper bool, err error) {
	conn, reply, err := d.open(ctx, proto.Request{Op: proto.OpDial, Port: port, Role: role})
	return conn, reply.NoKeeper, err
}

// Probe passes a command to the probe guest, and returns its answer.
func (d Dir) Probe(ctx context.Context, command []byte) (uint64, error) {
	reply, err := d.roundTrip(ctx, proto.Request{Op: proto.OpProbe, Probe: command})
	return reply.Answer, err
}

// Stats describes the running machine.
func (d Dir) Stats(ctx context.Context) (proto.Stats, error) {
	reply, err := d.roundTrip(ctx, proto.Request{Op: proto.OpStats})
	if err != nil || reply.Stats == nil {
		return proto.Stats{}, err
	}
	return *reply.Stats, nil
}

// AwaitIdle returns once the guest may sleep. With rule.Now it fails with proto.ErrBusy rather than wait.
func (d Dir) AwaitIdle(ctx context.Context, rule proto.IdleRule) error {
	_, err := d.roundTrip(ctx, proto.Request{Op: proto.OpAwaitIdle, Idle: rule})
	return err
}

// After says what becomes of a machine once it has been captured.
type After int

const (
	// RunOn leaves it running.
	RunOn After = iota
	// Suspend ends its process.
	Suspend
	// Sleep does so too, but fails with proto.ErrBusy if the guest has had anything to do since AwaitIdle returned.
	Sleep
)

// Capture sends to sink what has changed in a machine with this much RAM, and then calls commit,
// which must make the result durable and the parent of the next capture.
// If anything fails before that, the guest runs on and no change is forgotten.
func (d Dir) Capture(ctx context.Context, sink proto.Sink, ram int64, after After, commit func(*proto.Saved) error) error {
	request := proto.Request{Op: proto.OpCapture, Suspend: after == Suspend}
	if after == Sleep {
		request.Op = proto.OpSleep
	}
	c, err := d.call(ctx, request)
	if err != nil {
		return err
	}
	defer c.close()
	stream := &errorTrap{r: bufio.NewReaderSize(c, 64<<10)}
	if err := proto.ReadPages(stream, sink, ram); stream.err != nil {
		return c.explain(stream.err)
	} else if err != nil {
		return err
	}
	reply, err := c.reply(stream)
	if err != nil {
		return err
	}
	if reply.Saved == nil {
		return errors.New("the VM's process sent no state")
	}
	if err := commit(reply.Saved); err != nil {
		return err
	}
	// The snapshot is committed, so neither the context nor the process can make the capture fail now.
	c.detach()
	if err := c.SetDeadline(time.Time{}); err != nil {
		return err
	}
	if _, err := c.Write([]byte{proto.Committed}); err == nil {
		_, _ = c.Read(make([]byte, 1))
	}
	return nil
}

// Written returns the pages of RAM that the next snapshot would look at, and leaves them for it.
func (d Dir) Written(ctx context.Context, ram int64) ([]uint32, error) {
	pages, enough := writtenPages(bitmap.New(ram/snapshot.PageSize)), errors.New("only looking")
	if err := d.Capture(ctx, pages, ram, RunOn, func(*proto.Saved) error { return enough }); err != enough {
		return nil, err
	}
	var list []uint32
	for page := range bitmap.Set(pages).Runs(1) {
		list = append(list, uint32(page))
	}
	return list, nil
}

// writtenPages is a proto.Sink that keeps only the numbers of RAM's pages.
type writtenPages bitmap.Set

func (writtenPages) Reset(string, int64) error       { return nil }
func (writtenPages) Zero(string, int64, int64) error { return nil }

func (w writtenPages) WriteAt(space string, p []byte, off int64) error {
	if first, n := off/snapshot.PageSize, int64(len(p)/snapshot.PageSize); space == proto.SpaceRAM && first+n <= 64*int64(len(w)) {
		bitmap.Set(w).Add(first, n)
	}
	return nil
}

// errorTrap remembers its reader's last error, so that this can be told from an error of the consumer.
type errorTrap struct {
	r   io.Reader
	err error
}

func (t *errorTrap) Read(p []byte) (n int, err error) {
	n, t.err = t.r.Read(p)
	return n, t.err
}

// Attachment is a keeper's connection to a running VM.
type Attachment struct {
	// Link is a SOCK_SEQPACKET socket that carries the guest's Ethernet frames. The caller closes it.
	Link *os.File
	// OtherRelease says that the VM's process has another proto.LinkVersion.
	OtherRelease bool
	conn         *net.UnixConn
}

// Attach takes over the VM's network link, and the calls that its guest makes to the host.
func (d Dir) Attach(ctx context.Context) (*Attachment, error) {
	conn, reply, err := d.open(ctx, proto.Request{Op: proto.OpAttach, Link: proto.LinkVersion})
	if err != nil {
		return nil, err
	}
	a := &Attachment{OtherRelease: reply.Link != proto.LinkVersion, conn: conn}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if a.Link, err = a.receive(); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return a, nil
}

func (a *Attachment) receive() (*os.File, error) {
	m, err := unixsock.Receive(a.conn, make([]byte, 1), 1)
	if err != nil {
		return nil, ErrGone
	}
	if len(m.FDs) == 0 {
		return nil, errors.New("no descriptor came from the VM's process")
	}
	return m.Files("guest")[0], nil
}

// Accept returns the guest's next call. It fails with ErrGone when the process ends, or after Close.
func (a *Attachment) Accept() (net.Conn, error) {
	file, err := a.receive()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return net.FileConn(file)
}

// Addr makes an Attachment a net.Listener.
func (a *Attachment) Addr() net.Addr { return a.conn.RemoteAddr() }

// Close stops taking calls.
func (a *Attachment) Close() error { return a.conn.Close() }
