//go:build linuxguest

package e2e

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/sandbox"
)

// hostShell prepares a script that has vmmctl, the shared home and an empty folder.
func hostShell(t *testing.T, script string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), "/bin/bash", append([]string{"-euc", script, "bash"}, args...)...)
	cmd.Dir = t.TempDir()
	cmd.Env = append(os.Environ(), "VMMCTL_HOME="+home.Dir(), "PATH="+filepath.Join(os.Getenv("TORPOR_PREFIX"), "bin")+":/usr/bin:/bin")
	return cmd
}

func wantPrinted(t *testing.T, cmd *exec.Cmd, want string) {
	t.Helper()
	if got, err := cmd.CombinedOutput(); err != nil || !strings.HasSuffix(string(got), want) {
		t.Errorf("%v; printed:\n%s\nwant it to end with:\n%s", err, got, want)
	}
}

// example returns a page's first block of code in a language that starts with a word.
func example(t *testing.T, page, language, word string) string {
	manual, err := os.ReadFile(page)
	check(t, err)
	_, rest, _ := strings.Cut(string(manual), "```"+language+"\n"+word)
	rest, _, _ = strings.Cut(rest, "```")
	return word + rest
}

func firstExample(t *testing.T, page string) string { return example(t, page, "sh", "vmmctl") }

func TestCLIManualsExample(t *testing.T) {
	wantPrinted(t, hostShell(t, firstExample(t, "../docs/cli.md")), "\ndraft\n")
}

func TestReadmesExample(t *testing.T) {
	if got, err := hostShell(t, firstExample(t, "../README.md")).CombinedOutput(); err != nil || !strings.Contains(string(got), "PostgreSQL 16") {
		t.Errorf("%v; printed:\n%s", err, got)
	}
}

func TestCLI(t *testing.T) {
	s := create(t, sandbox.Options{})
	name := s.Name()

	t.Run("streams and files", func(t *testing.T) {
		wantPrinted(t, hostShell(t, `
			echo in | PASSED=on vmmctl exec $1 -i -e PASSED -e 'SET=a,b=c' -w /tmp -- sh -c 'echo $(cat) $PASSED $SET $(pwd) >&2; exit 3' 2>err || echo $? $(<err)
			vmmctl exec $1 /etc/hostname 2>/dev/null || echo $?
			vmmctl exec $1 -- yes | head -n 1; echo ${PIPESTATUS[0]}
			mkdir tree; echo leaf >tree/file; ln -s file tree/link
			vmmctl cp tree $1:/tmp; vmmctl cp $1:/tmp/tree back; echo $(readlink back/link) $(vmmctl cp $1:/tmp/tree/file -)
			id=$(vmmctl exec -d $1 -- sleep 999)
			vmmctl procs $1 | grep -c "^$id .* running"
			vmmctl kill $1 $id -s kill; vmmctl attach $1 $id || echo $?`, name),
			"3 in on a,b=c /tmp\n126\ny\n141\nfile leaf\n1\n137\n")
	})

	t.Run("signals", func(t *testing.T) {
		cmd := hostShell(t, `exec vmmctl exec $1 -- sh -c 'echo ready; exec sleep 999'`, name)
		var stderr strings.Builder
		cmd.Stderr = &stderr
		out, err := cmd.StdoutPipe()
		check(t, err)
		check(t, cmd.Start())
		bufio.NewScanner(out).Scan()
		suspend(t, s) // a signal wakes it
		check(t, cmd.Process.Signal(syscall.SIGTERM))
		// Had the signal stopped vmmctl and not the command, vmmctl would say so.
		if cmd.Wait(); cmd.ProcessState.ExitCode() != 128+int(syscall.SIGTERM) || stderr.Len() > 0 {
			t.Errorf("%v, with %q", cmd.ProcessState, &stderr)
		}
	})

	t.Run("terminal", func(t *testing.T) {
		cmd := hostShell(t, `exec vmmctl exec -it $1 -- /guesttool watch-size`, withTool(t, s).Name())
		terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 30, Cols: 90})
		check(t, err)
		defer terminal.Close()
		lines := bufio.NewScanner(terminal)
		await := func(want string) {
			for lines.Scan() && lines.Text() != want {
				t.Log(lines.Text())
			}
			if lines.Text() != want {
				t.Fatalf("never printed %q", want)
			}
		}
		await("30 90")
		check(t, pty.Setsize(terminal, &pty.Winsize{Rows: 40, Cols: 100}))
		await("40 100")
		suspend(t, s) // and so does a key
		terminal.WriteString("\x03")
		if cmd.Wait(); cmd.ProcessState.ExitCode() != 128+int(syscall.SIGINT) {
			t.Error(cmd.ProcessState)
		}
		modes, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)
		if check(t, err); modes.Lflag&unix.ECHO == 0 {
			t.Error("the terminal was left raw")
		}
	})
}
