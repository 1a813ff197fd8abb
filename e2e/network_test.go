//go:build linuxguest

package e2e

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/torpor/torpor/sandbox"
	"github.com/torpor/torpor/sandbox/keeperctl"
)

// viaGateway returns the rule that allows a listener on the host's loopback, and its address in the guest.
func viaGateway(l net.Listener) (rule, addr string) {
	port := l.Addr().(*net.TCPAddr).Port
	return fmt.Sprint("host:", port), fmt.Sprint("host.torpor.internal:", port)
}

func listenOnLoopback(t *testing.T) *net.TCPListener {
	l, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check(t, err)
	check(t, l.SetDeadline(time.Now().Add(5*time.Minute)))
	t.Cleanup(func() { l.Close() })
	return l
}

func startTool(t *testing.T, s *sandbox.Sandbox, args ...string) (id string) {
	t.Helper()
	id, err := s.Start(t.Context(), sandbox.Command{Args: append([]string{tool}, args...)})
	check(t, err)
	return id
}

// expectOutcome waits for a process, whose output must hold want.
func expectOutcome(t *testing.T, s *sandbox.Sandbox, id string, code int, want string) {
	t.Helper()
	var out bytes.Buffer
	exit, err := s.Attach(t.Context(), id, sandbox.Streams{Stdout: &out, Stderr: &out})
	if err != nil || exit.Code != code || !strings.Contains(out.String(), want) {
		t.Errorf("%s: status %d, output %q, %v; want %d and %q", s.Name(), exit.Code, &out, err, code, want)
	}
}

// fallAsleep suspends until that lasts: a segment that was on its way wakes the sandbox once more.
func fallAsleep(t *testing.T, s *sandbox.Sandbox) {
	t.Helper()
	eventually(t, "the sandbox stays asleep", func() bool {
		suspend(t, s)
		time.Sleep(time.Second)
		return inspect(t, s).PID == 0
	})
}

func TestSlowReplyWakesTheSandbox(t *testing.T) {
	asked, answer := make(chan struct{}, 1), make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked <- struct{}{}
		select {
		case <-answer:
			io.WriteString(w, "worth the wait")
		case <-r.Context().Done():
		}
	}))
	t.Cleanup(server.Close)
	rule, addr := viaGateway(server.Listener)
	s := withTool(t, create(t, sandbox.Options{Egress: []string{rule}}))
	id := startTool(t, s, "http-get", "http://"+addr)
	eventually(t, "the request has come", func() bool {
		if list, _ := s.Processes(t.Context()); len(list) > 0 && !list[0].Running {
			expectOutcome(t, s, id, 0, "a request that is still waiting")
			t.FailNow()
		}
		return len(asked) > 0
	})
	due := time.After(20 * time.Second)
	fallAsleep(t, s)
	asleep := inspect(t, s)
	<-due
	if now := inspect(t, s); now.State != sandbox.Suspended || now.PID != 0 || now.Snapshot != asleep.Snapshot {
		t.Fatalf("before the reply, the sandbox is %s with process %d", now.State, now.PID)
	}
	close(answer)
	eventually(t, "the reply has woken the sandbox", func() bool { return inspect(t, s).State == sandbox.Running })
	expectOutcome(t, s, id, 0, "worth the wait")
}

func TestPublishedPortWakesTheSandbox(t *testing.T) {
	l := listenOnLoopback(t)
	opts := sandbox.Options{Egress: []string{"none"}, Ports: []string{l.Addr().String() + ":80"}}
	if _, err := home.Create(t.Context(), opts); err == nil || !strings.Contains(err.Error(), "in use") {
		t.Fatalf("publishing a port that is taken: %v", err)
	}
	l.Close()
	s := withTool(t, create(t, opts))
	startTool(t, s, "http-count", ":80")
	sh(t, s, "until [ -e /listening ]; do sleep 0.1; done")
	for n := 1; n <= 3; n++ {
		response, err := http.Get("http://" + l.Addr().String())
		check(t, err)
		if body, err := io.ReadAll(response.Body); err != nil || string(body) != fmt.Sprint(n) {
			t.Errorf("request %d got %q, %v", n, body, err)
		}
		response.Body.Close()
		fallAsleep(t, s)
	}
	check(t, s.Remove(t.Context(), true))
	again, err := net.Listen("tcp", l.Addr().String())
	check(t, err)
	again.Close()
	eventually(t, "the keeper has left", func() bool {
		time.Sleep(3 * time.Second) // Asking keeps it there for two.
		pid, err := keeperctl.PID(t.Context(), home.Dir())
		return pid == 0 && err == nil
	})
}

func TestInheritedConnectionsAreReset(t *testing.T) {
	l, other := listenOnLoopback(t), listenOnLoopback(t)
	rule, addr := viaGateway(l)
	s := withTool(t, create(t, sandbox.Options{Egress: []string{rule}}))
	connect := func(s *sandbox.Sandbox) (id string, conn net.Conn) {
		id = startTool(t, s, "tcp-read", addr)
		conn, err := l.Accept()
		check(t, err)
		t.Cleanup(func() { conn.Close() })
		io.WriteString(conn, "hello")
		eventually(t, "the guest has read", func() bool {
			list, err := s.Processes(t.Context())
			check(t, err)
			return list[len(list)-1].Exit.Offset > 0
		})
		return id, conn
	}
	id, conn := connect(s)

	forks, err := s.Fork(t.Context(), "")
	check(t, err)
	fork := adopt(t, forks[0])
	expectOutcome(t, fork, id, 1, "connection reset")
	_, denied := viaGateway(other)
	expectOutcome(t, fork, startTool(t, fork, "tcp-read", denied), 1, "connection refused")
	io.WriteString(conn, " again")
	conn.Close()
	expectOutcome(t, s, id, 0, "hello again")

	id, conn = connect(s)
	_, err = s.Rollback(t.Context(), string(takeSnapshot(t, s).ID), sandbox.WakeOptions{})
	check(t, err)
	expectOutcome(t, s, id, 1, "connection reset")
	if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("after a rollback, the server read %v", err)
	}

	// The next keeper, which another sandbox's wake starts, takes over this one too.
	id, _ = connect(s)
	suspend(t, fork)
	keeper, err := keeperctl.PID(t.Context(), home.Dir())
	if err != nil || keeper == 0 {
		t.Fatalf("the keeper is %d, %v", keeper, err)
	}
	check(t, syscall.Kill(keeper, syscall.SIGKILL))
	eventually(t, "the keeper is gone", func() bool { return syscall.Kill(keeper, 0) != nil })
	output(t, fork, "true")
	expectOutcome(t, s, id, 1, "connection reset")

	// The keeper replaces its stack's process with no help.
	id, _ = connect(s)
	check(t, syscall.Kill(stackProcess(t), syscall.SIGKILL))
	expectOutcome(t, s, id, 1, "connection reset")
	connect(s)
}

// stackProcess returns the confined child in which the home's keeper has frames parsed.
func stackProcess(t *testing.T) int {
	keeper, err := keeperctl.PID(t.Context(), home.Dir())
	check(t, err)
	entries, err := os.ReadDir("/proc")
	check(t, err)
	for _, entry := range entries {
		status, _ := os.ReadFile("/proc/" + entry.Name() + "/status")
		if !bytes.Contains(status, fmt.Appendf(nil, "PPid:\t%d\n", keeper)) {
			continue
		}
		if args, _ := os.ReadFile("/proc/" + entry.Name() + "/cmdline"); bytes.HasSuffix(args, []byte("\x00netstack\x00")) {
			if !bytes.Contains(status, []byte("Seccomp:\t2")) {
				t.Errorf("the stack's process is not confined:\n%s", status)
			}
			pid, err := strconv.Atoi(entry.Name())
			check(t, err)
			return pid
		}
	}
	t.Fatal("the keeper has no process for its stack")
	return 0
}

func TestDownloadIsWholeAcrossSuspends(t *testing.T) {
	l := listenOnLoopback(t)
	rule, addr := viaGateway(l)
	s := withTool(t, create(t, sandbox.Options{Egress: []string{rule}}))
	id, err := s.Start(t.Context(), sandbox.Command{Args: []string{"sh", "-c", tool + " tcp-read " + addr + " >/dev/shm/got"}})
	check(t, err)
	conn, err := l.Accept()
	check(t, err)
	sent, random := sha256.New(), rand.NewChaCha8([32]byte{})
	for range 3 {
		// The host's buffers take this at once, so the suspend finds it on its way.
		_, err := io.CopyN(io.MultiWriter(conn, sent), random, 1<<20)
		check(t, err)
		suspend(t, s)
	}
	conn.Close()
	eventually(t, "the sandbox has woken", func() bool { return inspect(t, s).State == sandbox.Running })
	expectOutcome(t, s, id, 0, "")
	got := sha256.New()
	check(t, s.ReadFile(t.Context(), "/dev/shm/got", got))
	if !bytes.Equal(got.Sum(nil), sent.Sum(nil)) {
		t.Error("the guest got other bytes than were sent")
	}
}

// Long segments pass the guest's kernel uncut, so it must be told rightly how to cut them.
func TestStreamsPassAGuestThatRoutesToANarrowLink(t *testing.T) {
	l := listenOnLoopback(t)
	rule, addr := viaGateway(l)
	s := withTool(t, create(t, sandbox.Options{Egress: []string{rule}}))
	id := startTool(t, s, "behind-router", "1280", "tcp-echo", strings.Replace(addr, "host.torpor.internal", "10.0.2.2", 1))
	conn, err := l.AcceptTCP()
	check(t, err)
	defer conn.Close()
	check(t, conn.SetDeadline(time.Now().Add(2*time.Minute)))
	sent := make([]byte, 2<<20)
	rand.NewChaCha8([32]byte{}).Read(sent)
	go func() {
		conn.Write(sent)
		conn.CloseWrite()
	}()
	if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("%d of %d bytes came back, or other ones: %v", len(got), len(sent), err)
	}
	expectOutcome(t, s, id, 0, "")
}

func TestGuestAsksForASnapshot(t *testing.T) {
	s := withTool(t, create(t, sandbox.Options{Egress: []string{"none"}}))
	answer := output(t, s, tool, "host-snapshot")
	if id := regexp.MustCompile(`"id":"(\w+)"`).FindStringSubmatch(answer); id == nil || id[1] != string(inspect(t, s).Snapshot) {
		t.Errorf("the host answered %q", answer)
	}
}
