package system

import (
	"os"
	"testing"
)

// The rest of this package needs to be process 1, and is tested in e2e.

func TestWithOwnName(t *testing.T) {
	for _, c := range []struct{ hosts, old, name, want string }{
		{"", "", "localhost", ""},
		{"192.0.2.1 mine", "localhost", "a", "192.0.2.1 mine\n127.0.1.1\ta\n"},
		{"127.0.1.1\ta\n127.0.1.1\tab\n", "a", "b", "127.0.1.1\tab\n127.0.1.1\tb\n"},
	} {
		if got := withOwnName(c.hosts, c.old, c.name); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestReservedThreadsStay(t *testing.T) {
	const n = 4 * spareThreads // more than a test has anyway
	reserveThreads(n)
	if threads, err := os.ReadDir("/proc/self/task"); len(threads) < n {
		t.Errorf("%d threads remain of %d: %v", len(threads), n, err)
	}
}
