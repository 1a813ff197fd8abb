package system

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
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

func cycles() uint64 {
	sample := []metrics.Sample{{Name: "/gc/cycles/total:gc-cycles"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// A limit that stayed put would make a heap above it collect without pause, and
// one that was never set would not collect at all.
func TestMemoryLimitFollowsTheLiveHeap(t *testing.T) {
	if err := tuneRuntime(); err != nil {
		t.Fatal(err)
	}
	const block, liveBlocks, churn = 128 << 10, 128, 4096
	live := make([][]byte, liveBlocks)
	before := cycles()
	for i := range churn {
		live[i%liveBlocks] = make([]byte, block)
		runtime.Gosched()
	}
	collections, limit := cycles()-before, debug.SetMemoryLimit(-1)
	runtime.KeepAlive(live)
	if collections == 0 || collections > churn/16 || limit < block*liveBlocks || limit > 16*block*liveBlocks {
		t.Errorf("%d collections, and a limit of %d bytes", collections, limit)
	}
}
