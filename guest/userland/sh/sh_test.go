package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// TestMain makes the test binary the shell when it is called as one.
func TestMain(m *testing.M) {
	if os.Args[0] == "sh" {
		main()
		return
	}
	os.Exit(m.Run())
}

func TestShell(t *testing.T) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		args   []string
		stdin  string
		want   string
		status int
	}{
		{args: []string{"-c", ""}},
		{args: []string{"-c", `echo $0 $# "$2"`, "name", "a", "b c"}, want: "name 2 b c\n"},
		{args: []string{"-ec", "false; echo no"}, status: 1},
		{args: []string{"-o", "pipefail", "-c", "false | true"}, status: 1},
		{args: []string{"-s", "x"}, stdin: "echo $1; exit 3", want: "x\n", status: 3},
		{args: []string{"/no/such"}, status: 127},
		{args: []string{"-c", "if"}, status: 2},
		{args: []string{"-c", "exec /no/such"}, status: 127},
		{args: []string{"-c", "sleep 600 & kill $!; wait $!; echo $?"}, want: "143\n"},
		{args: []string{"-c", `sh -c 'test $$ = $(until cat pid 2>/dev/null; do :; done)' & echo $! >p; mv p pid; wait $!`}},
		{args: []string{"-c", `v="it's"; f() { echo $v $1 $2; }; f "$1" $((1+1)) >out & wait; cat out`, "sh", "arg"}, want: "it's arg 2\n"},
		{args: []string{"-c", `p=$$; (while kill -0 $p 2>/dev/null; do sleep 0.01; done; echo after) &`}, want: "after\n"},
		{args: []string{"-c", "cat <<E &\nhere\nE\nwait"}, want: "here\n"},
		{args: []string{"-c", "exit 4 & wait $!"}, status: 4},
		{args: []string{"-c", `pid=$$; exec sh -c "test \$\$ = $pid"`}},
		{args: []string{"-c", `(exec echo sub); echo $(exec echo shell)`}, want: "sub\nshell\n"},
		{args: []string{"-c", `trap 'echo caught; exit 5' TERM; kill $$; while :; do sleep 0.01; done`}, want: "caught\n", status: 5},
		{args: []string{"-c", `trap '' INT; trap 'echo bye' EXIT; kill -INT $$; sleep 0.05`}, want: "bye\n"},
		{args: []string{"-c", `trap "kill \$!; exit 8" USR1; sleep 600 & kill -s USR1 $$; wait; sleep 1`}, status: 8},
		{args: []string{"-c", `mkdir d; cd d; ls .. & wait; exec ls ..`}, want: "d\nd\n"},
		{args: []string{"-c", `umask 027; sh -c umask`}, want: "0027\n"},
		{args: []string{"-i"}, stdin: "echo a\n)\nfalse\nif true\nthen echo b; fi\nexit 6\n", want: "a\nb\n", status: 6},
	} {
		script := strings.Join(c.args, " ")
		cmd := &exec.Cmd{Path: self, Args: append([]string{"sh"}, c.args...), Dir: t.TempDir(), Stdin: strings.NewReader(c.stdin), WaitDelay: 30 * time.Second}
		out, _ := cmd.Output()
		if string(out) != c.want || cmd.ProcessState.ExitCode() != c.status {
			t.Errorf("sh %s: got %q and status %d, want %q and %d", script, out, cmd.ProcessState.ExitCode(), c.want, c.status)
		}
	}
}
