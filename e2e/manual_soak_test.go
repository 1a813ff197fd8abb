//go:build linuxguest && soak

package e2e

import (
	"net"
	"os"
	"strconv"
	"strings"
	"testing"
)

// edited returns text with each old part replaced by the new one that follows it.
func edited(t *testing.T, text string, oldNew ...string) string {
	for i := 0; i < len(oldNew); i += 2 {
		if !strings.Contains(text, oldNew[i]) {
			t.Fatalf("%q is no longer in:\n%s", oldNew[i], text)
		}
	}
	return strings.NewReplacer(oldNew...).Replace(text)
}

// The edits are the waits of someone who types, and what stands in for the internet.
func TestSoakTheManualsExamples(t *testing.T) {
	t.Run("volumes", func(t *testing.T) {
		wantPrinted(t, hostShell(t, "trap 'vmmctl rm -f writer reader >/dev/null' EXIT\n"+example(t, "../docs/volumes.md", "sh", "mkdir")), "\nfindings\n")
	})

	t.Run("network", func(t *testing.T) {
		free, err := net.Listen("tcp", "127.0.0.1:0")
		check(t, err)
		check(t, free.Close())
		script := edited(t, firstExample(t, "../docs/network.md"), "8080", strconv.Itoa(free.Addr().(*net.TCPAddr).Port), "curl ", "curl -s ",
			"vmmctl suspend", "until vmmctl exec web -- cat /proc/net/tcp /proc/net/tcp6 | grep -q ':0050 '; do :; done\nvmmctl suspend")
		wantPrinted(t, hostShell(t, "trap 'vmmctl rm -f web >/dev/null' EXIT\n"+script), "\nhello\n")
	})

	t.Run("serve", func(t *testing.T) {
		script := edited(t, firstExample(t, "../docs/serve.md"), " &\n", " 2>/dev/null &\nuntil [ -S \"$VMMCTL_HOME/serve.sock\" ]; do sleep 0.1; done\n")
		// The home's own path is too long for curl, and a server that was killed has left its socket.
		wantPrinted(t, hostShell(t, `ln -s "$VMMCTL_HOME" home; VMMCTL_HOME=home; rm -f home/serve.sock
			trap 'kill $!; wait; vmmctl rm -f box >/dev/null' EXIT
			`+script), "\n{\"stdout\":\"aGkK\"}\n{\"exit_code\":0}\n")
	})

	t.Run("python", func(t *testing.T) {
		startServe(t)
		cmd := hostShell(t, `python3 -Bc "$1"`, example(t, "../docs/python.md", "python", "from"))
		folder, err := os.Getwd()
		check(t, err)
		cmd.Env = append(cmd.Env, "PYTHONPATH="+folder+"/../sdk/python/src", "TORPOR_SERVER=")
		wantPrinted(t, cmd, "hello\n\n")
	})

	t.Run("wake hook", func(t *testing.T) {
		script := edited(t, firstExample(t, "../docs/guest.md"), "--image debian:12", `--rootfs "$DEBIAN_ROOTFS"`)
		wantPrinted(t, hostShell(t, script+`
			for _ in 1 2; do vmmctl run --rm --template web -- cat /run/token; done >tokens
			vmmctl template rm web
			sort -u tokens | wc -l`), "\n2\n")
	})
}
