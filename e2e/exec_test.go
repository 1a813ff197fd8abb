//go:build linuxguest

package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/torpor/torpor/sandbox"
)

func noise(size int) []byte {
	data := make([]byte, size)
	rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func same[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %.400q, want %.400q", what, fmt.Sprintf("%+v", got), fmt.Sprintf("%+v", want))
	}
}

func guestFile(t testing.TB, s *sandbox.Sandbox, path string) string {
	t.Helper()
	var text strings.Builder
	check(t, s.ReadFile(t.Context(), path, &text))
	return text.String()
}

type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) {
	f(p)
	return len(p), nil
}

func TestExec(t *testing.T) {
	s := withTool(t, create(t, sandbox.Options{}))
	run := func(t *testing.T, cmd sandbox.Command) sandbox.Exit {
		t.Helper()
		exit, err := s.Exec(t.Context(), cmd)
		check(t, err)
		return exit
	}

	t.Run("streams", func(t *testing.T) {
		var stdout, stderr bytes.Buffer
		input := noise(5 << 20)
		exit := run(t, sandbox.Command{
			Args:    []string{"sh", "-c", "cat; echo oops >&2; exit 7"},
			Streams: sandbox.Streams{Stdin: bytes.NewReader(input), Stdout: &stdout, Stderr: &stderr},
		})
		same(t, "exit", exit, sandbox.Exit{Code: 7, Offset: 5<<20 + 5})
		same(t, "stdout", stdout.String(), string(input))
		same(t, "stderr", stderr.String(), "oops\n")
	})

	t.Run("user, environment and folder", func(t *testing.T) {
		check(t, s.WriteFile(t.Context(), "/etc/passwd", strings.NewReader("ann:x:1000:100::/home/ann:/bin/sh\n"), 0o644))
		check(t, s.WriteFile(t.Context(), "/etc/group", strings.NewReader("staff:x:50:ann\n"), 0o644))
		var out bytes.Buffer
		run(t, sandbox.Command{Args: []string{tool, "whoami"}, User: "ann", Dir: "/tmp", Env: []string{"GREETING=a b"}, Streams: sandbox.Streams{Stdout: &out}})
		same(t, "whoami", out.String(), "1000 100 [50] /home/ann /tmp a b\n")
		exit := run(t, sandbox.Command{Args: []string{"sh", "-c", "echo >/tmp/mine && echo >/dev/stdout && ! echo >/etc/mine"}, User: "4242:4242"})
		same(t, "status of a user's writes", exit.Code, 0)
	})

	t.Run("refusals", func(t *testing.T) {
		for want, cmd := range map[string]sandbox.Command{
			"command not found": {Args: []string{"no-such"}},
			"permission denied": {Args: []string{"/etc/hosts"}},
			`no user "bob"`:     {Args: []string{"true"}, User: "bob"},
			"folder /root":      {Args: []string{"true"}, User: "4242", Dir: "/root"},
		} {
			_, err := s.Exec(t.Context(), cmd)
			if err == nil || !strings.Contains(err.Error(), want) ||
				errors.Is(err, sandbox.ErrCommandNotFound) != (want == "command not found") ||
				errors.Is(err, sandbox.ErrNotExecutable) != (want == "permission denied") ||
				errors.Is(err, sandbox.ErrInvalid) != (cmd.User != "") {
				t.Errorf("got %v, want %s", err, want)
			}
		}
	})

	t.Run("time-out and signals", func(t *testing.T) {
		sleep := []string{"sleep", "3600"}
		same(t, "time-out", run(t, sandbox.Command{Args: sleep, Timeout: time.Millisecond}), sandbox.Exit{Code: 137, Signal: 9, TimedOut: true})
		signals := make(chan syscall.Signal, 1)
		signals <- syscall.SIGTERM
		same(t, "signal", run(t, sandbox.Command{Args: sleep, Streams: sandbox.Streams{Signals: signals}}), sandbox.Exit{Code: 143, Signal: 15})
	})

	t.Run("terminal", func(t *testing.T) {
		var screen strings.Builder
		sizes := make(chan sandbox.TerminalSize, 1)
		keys, keyboard := io.Pipe()
		defer keyboard.Close()
		exit := run(t, sandbox.Command{Args: []string{tool, "terminal"}, User: "4242", Terminal: &sandbox.TerminalSize{Rows: 30, Cols: 100},
			Streams: sandbox.Streams{Stdin: keys, Resize: sizes, Stdout: writerFunc(func(p []byte) {
				switch screen.Write(p); screen.String() {
				case "30x100\r\n":
					sizes <- sandbox.TerminalSize{Rows: 50, Cols: 132}
				case "30x100\r\n50x132\r\n":
					keyboard.Write([]byte{'C' - '@'})
				}
			})}})
		same(t, "signal after Ctrl-C", exit.Signal, int(syscall.SIGINT))
	})

	t.Run("orphans", func(t *testing.T) {
		pid := output(t, s, tool, "orphan")
		if status := guestFile(t, s, "/proc/"+pid+"/status"); !strings.Contains(status, "PPid:\t1\n") {
			t.Errorf("the orphan is not init's:\n%s", status)
		}
		sh(t, s, "kill -TERM 1; kill "+pid)
		eventually(t, "the orphan is reaped", func() bool {
			return errors.Is(s.ReadFile(t.Context(), "/proc/"+pid+"/stat", io.Discard), fs.ErrNotExist)
		})
	})

	t.Run("system", func(t *testing.T) {
		mounts := guestFile(t, s, "/proc/mounts")
		for _, want := range []string{" / overlay ", " /sys/fs/cgroup cgroup2 ", " /dev/pts devpts ", " /dev/shm tmpfs ", "discard"} {
			if !strings.Contains(mounts, want) {
				t.Errorf("no %q in\n%s", want, mounts)
			}
		}
		if routes := guestFile(t, s, "/proc/net/route"); !strings.Contains(routes, "eth0\t00000000\t0202000A") {
			t.Errorf("no default route in\n%s", routes)
		}
		check(t, s.WriteFile(t.Context(), "/script", strings.NewReader("#!/usr/bin/env sh\nmv /var /moved && echo $1\n"), 0o755))
		same(t, "a script that renames a folder of the image", output(t, s, "/script", "done"), "done")
	})

	t.Run("sidecar", func(t *testing.T) {
		pid := func() string { return sh(t, s, "pidof agentmem; true") }
		first := pid()
		sh(t, s, "kill -KILL "+first)
		eventually(t, "agentmem runs again", func() bool { now := pid(); return now != "" && now != first })
	})

	t.Run("copy", func(t *testing.T) {
		dir := t.TempDir()
		tree, old := filepath.Join(dir, "tree"), time.Unix(1e9, 5e8)
		check(t, errors.Join(
			os.MkdirAll(tree+"/sub/empty", 0o750),
			os.WriteFile(tree+"/sub/a b", noise(1<<20), 0o751),
			os.Link(tree+"/sub/a b", tree+"/hard"),
			os.Symlink("sub/a b", tree+"/soft"),
			os.Chtimes(tree+"/hard", old, old),
		))
		check(t, s.CopyIn(t.Context(), tree, "/tmp"))
		same(t, "through the link", guestFile(t, s, "/tmp/tree/soft"), string(noise(1<<20)))
		check(t, s.CopyOut(t.Context(), "/tmp/tree", dir+"/back"))
		same(t, "tree", describeTree(t, dir+"/back"), describeTree(t, tree))

		check(t, os.Chmod(tree+"/hard", 0o755|fs.ModeSetuid))
		check(t, s.CopyIn(t.Context(), tree+"/hard", "/tmp/tree"))
		output(t, s, "mknod", "/tmp/tree/null", "c", "1", "3")
		check(t, s.CopyOut(t.Context(), "/tmp/tree/.", dir+"/back"))
		if got := describeTree(t, dir+"/back"); strings.Contains(got, "null") || !strings.Contains(got, "hard -rwxr-xr-x") {
			t.Errorf("a device or setuid bit reached the host:\n%s", got)
		}
		if err := s.CopyOut(t.Context(), "/no/such", dir); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("a missing source gave %v", err)
		}
		check(t, s.WriteFile(t.Context(), "/etc/hosts", strings.NewReader("192.0.2.1 mine\n"), 0o644))
		same(t, "a file that is a mount point", guestFile(t, s, "/etc/hosts"), "192.0.2.1 mine\n")
	})
}

func describeTree(t *testing.T, root string) string {
	var list strings.Builder
	check(t, filepath.Walk(root, func(name string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		fmt.Fprint(&list, strings.TrimPrefix(name, root), " ", info.Mode(), " ")
		if target, err := os.Readlink(name); err == nil {
			fmt.Fprintln(&list, target)
		} else {
			fmt.Fprintln(&list, info.Sys().(*syscall.Stat_t).Nlink, info.ModTime())
		}
		return nil
	}))
	return list.String()
}
