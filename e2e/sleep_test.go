//go:build linuxguest

package e2e

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/torpor/torpor/sandbox"
)

func nap(t testing.TB, s *sandbox.Sandbox) {
	t.Helper()
	suspend(t, s)
	_, err := s.Resume(t.Context(), sandbox.WakeOptions{})
	check(t, err)
}

func checkCount(t *testing.T, text, last string) {
	t.Helper()
	n := 0
	for line := range strings.Lines(text) {
		if n++; line != strconv.Itoa(n)+"\n" {
			t.Fatalf("line %d is %q", n, line)
		}
	}
	same(t, "lines", strconv.Itoa(n), last)
}

func TestACounterIsFollowedAcross12Suspends(t *testing.T) {
	s := withTool(t, create(t, sandbox.Options{}))
	var stdout, stderr bytes.Buffer
	var received atomic.Int64
	stdin, stop := io.Pipe()
	done := make(chan error, 1)
	go func() {
		_, err := s.Exec(t.Context(), sandbox.Command{Args: []string{tool, "counter", "100"}, Streams: sandbox.Streams{
			Stdin: stdin, Stderr: &stderr,
			Stdout: writerFunc(func(p []byte) { stdout.Write(p); received.Add(1) }),
		}})
		done <- err
	}()
	for range 12 {
		before := received.Load()
		eventually(t, "more output has come", func() bool { return received.Load() > before || len(done) > 0 })
		nap(t, s)
	}
	stop.Close()
	check(t, <-done)
	checkCount(t, stdout.String(), stderr.String())
}

// The input is more than the guest retains, and both directions are full at each suspend.
func TestInputAndOutputInFlightSurviveSuspends(t *testing.T) {
	s := create(t, sandbox.Options{})
	input := noise(9 << 20)
	var out bytes.Buffer
	next := 1
	exit, err := s.Exec(t.Context(), sandbox.Command{Args: []string{"cat"}, Streams: sandbox.Streams{
		Stdin: bytes.NewReader(input),
		Stdout: writerFunc(func(p []byte) {
			if out.Write(p); out.Len() >= next {
				next += 4 << 20
				nap(t, s)
			}
		}),
	}})
	check(t, err)
	same(t, "exit", exit, sandbox.Exit{Offset: 9 << 20})
	same(t, "output", out.String(), string(input))

	check(t, s.WriteFile(t.Context(), "/big", io.MultiReader(bytes.NewReader(input[:1<<20]), readerFunc(func() { nap(t, s) }), bytes.NewReader(input[1<<20:2<<20])), 0o600))
	out.Reset()
	napOnce := sync.OnceFunc(func() { nap(t, s) })
	check(t, s.ReadFile(t.Context(), "/big", writerFunc(func(p []byte) { napOnce(); out.Write(p) })))
	same(t, "file", out.String(), string(input[:2<<20]))
}

// A readerFunc is an empty reader with a side effect.
type readerFunc func()

func (f readerFunc) Read([]byte) (int, error) {
	f()
	return 0, io.EOF
}

func TestProcessesAndTheirOutputSurviveSleep(t *testing.T) {
	s := withTool(t, create(t, sandbox.Options{}))
	id, err := s.Start(t.Context(), sandbox.Command{Args: []string{tool, "counter", "1"}, OpenStdin: true})
	check(t, err)
	var pieces bytes.Buffer
	var offset uint64
	for range 2 {
		suspend(t, s)
		ctx, leave := context.WithCancel(t.Context())
		exit, _ := s.Attach(ctx, id, sandbox.Streams{Offset: offset, Stdout: writerFunc(func(p []byte) { pieces.Write(p); leave() })})
		leave()
		offset = exit.Offset
	}
	suspend(t, s)
	procs, err := s.Processes(t.Context())
	check(t, err)
	if len(procs) != 1 || procs[0].ID != id || !procs[0].Running {
		t.Fatalf("the processes are %+v", procs)
	}
	check(t, s.Signal(t.Context(), id, syscall.SIGTERM))
	exit, err := s.Attach(t.Context(), id, sandbox.Streams{Offset: offset, Stdout: &pieces})
	check(t, err)
	same(t, "exit", exit, sandbox.Exit{Code: 143, Signal: 15, Offset: uint64(pieces.Len())})
	checkCount(t, pieces.String(), strconv.Itoa(strings.Count(pieces.String(), "\n")))

	suspend(t, s)
	var replay bytes.Buffer
	_, err = s.Attach(t.Context(), id, sandbox.Streams{Stdout: &replay})
	check(t, err)
	same(t, "replay", replay.String(), pieces.String())
}

func TestACloneDoesNotWaitForTheOriginalsReader(t *testing.T) {
	const size = 6 << 20
	s := create(t, sandbox.Options{})
	var taken sandbox.Snapshot
	snapshotOnce := sync.OnceFunc(func() { taken = takeSnapshot(t, s) })
	exit, err := s.Exec(t.Context(), sandbox.Command{
		Args:    []string{"dd", "if=/dev/zero", "bs=1048576", "count=6", "status=none"},
		Streams: sandbox.Streams{Stdout: writerFunc(func([]byte) { snapshotOnce() })},
	})
	check(t, err)
	same(t, "the original's exit", exit, sandbox.Exit{Offset: size})

	clone := restore(t, taken, sandbox.PagingAuto)
	var procs []sandbox.Process
	eventually(t, "the clone's process has ended", func() bool {
		procs, err = clone.Processes(t.Context())
		check(t, err)
		return !procs[0].Running
	})
	var lost, kept uint64
	_, err = clone.Attach(t.Context(), procs[0].ID, sandbox.Streams{
		Stdout: writerFunc(func(p []byte) { kept += uint64(len(p)) }),
		OnGap:  func(n uint64) { lost += n },
	})
	if check(t, err); lost == 0 || lost+kept != size {
		t.Errorf("lost %d and kept %d of %d bytes", lost, kept, size)
	}
}

func TestWake(t *testing.T) {
	s := withTool(t, create(t, sandbox.Options{}))
	for name, hook := range map[string]string{"10-fails": "exit 3", "20-notes": `read name </etc/hostname; echo "$name" >>/hooked`} {
		check(t, s.WriteFile(t.Context(), "/etc/torpor/wake.d/"+name, strings.NewReader("#!/bin/sh\n"+hook+"\n"), 0o755))
	}
	sh(t, s, "echo >/hooked; echo '192.0.2.1 mine' >>/etc/hosts; date -u 010100002001")
	generation, machineID := guestFile(t, s, "/run/torpor/generation"), guestFile(t, s, "/etc/machine-id")
	taken := takeSnapshot(t, s)

	suspend(t, s)
	before := time.Now()
	var wall, monotonic int64
	_, err := fmt.Sscan(output(t, s, tool, "clocks"), &wall, &monotonic)
	// The guest's clock is behind by as long as the request took to arrive.
	if check(t, err); wall < before.UnixNano() || wall > time.Now().Add(time.Second).UnixNano() {
		t.Errorf("the guest's time is %v at %v", time.Unix(0, wall), time.Now())
	}
	same(t, "hooks run by a resume", guestFile(t, s, "/hooked"), "\n")
	same(t, "machine id after a resume", guestFile(t, s, "/etc/machine-id"), machineID)

	seen := map[string]bool{generation: true, machineID: true}
	fresh := func(what, value string) {
		if seen[value] {
			t.Errorf("the %s %q was seen before", what, value)
		}
		seen[value] = true
	}
	fresh("generation", guestFile(t, s, "/run/torpor/generation"))
	for _, paging := range pagings {
		clone := restore(t, taken, paging)
		fresh("generation", guestFile(t, clone, "/run/torpor/generation"))
		fresh("machine id", guestFile(t, clone, "/etc/machine-id"))
		fresh("random UUID", guestFile(t, clone, "/proc/sys/kernel/random/uuid"))
		same(t, "hooks run by a restore", guestFile(t, clone, "/hooked"), "\n"+clone.Name()+"\n")
		same(t, "hostname", guestFile(t, clone, "/proc/sys/kernel/hostname"), clone.Name()+"\n")
		hosts := guestFile(t, clone, "/etc/hosts")
		if !strings.Contains(hosts, " mine\n") || !strings.Contains(hosts, clone.Name()) || strings.Contains(hosts, s.Name()) {
			t.Errorf("/etc/hosts of %s is\n%s", clone.Name(), hosts)
		}
		eventually(t, "the console shows the failed hook", func() bool {
			console, err := clone.Logs()
			check(t, err)
			return bytes.Contains(console, []byte("10-fails: exit status 3"))
		})
	}
}
