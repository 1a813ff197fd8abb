package timers

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/guest/wire"
	"github.com/torpor/torpor/internal/base/quiet"
)

// fakeGuest has a clock that the test moves, and the timers that the test sets.
type fakeGuest struct {
	*Scanner
	t      *testing.T
	booted time.Time
	uptime time.Duration
}

type listed struct {
	function  string
	at, slack time.Duration
}

func newFakeGuest(t *testing.T) *fakeGuest {
	scanner, err := NewScanner(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	g := &fakeGuest{Scanner: scanner, t: t, booted: time.Now()}
	g.proc, g.now = t.TempDir(), func() time.Time { return g.booted.Add(g.uptime) }
	g.sleep = func(time.Duration) {}
	g.write(g.proc+"/stat", "procs_running 1\nprocs_blocked 0\n")
	g.Woke()
	return g
}

func (g *fakeGuest) write(path, text string) {
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		g.t.Fatal(err)
	}
	if err := os.Chtimes(path, g.now(), g.now()); err != nil {
		g.t.Fatal(err)
	}
}

// expect scans at an uptime, with ten seconds as the shortest long timer.
func (g *fakeGuest) expect(uptime time.Duration, want wire.Timers, timers ...listed) {
	g.t.Helper()
	g.uptime = uptime
	list := "cpu: 0\n clock 0:\n  .index:      0\nactive timers:\n"
	for i, l := range timers {
		list += fmt.Sprintf(" #%d: <00000000e8c3ec49>, %s, S:01\n # expires at %d-%d nsecs [in %d to %d nsecs]\n",
			i, l.function, l.at, l.at+l.slack, l.at-uptime, l.at+l.slack-uptime)
	}
	g.write(g.proc+"/timer_list", list)
	if got, err := g.Scan(10 * time.Second); err != nil || *got != want {
		g.t.Errorf("at %v: got %+v, %v; want %+v", uptime, got, err, want)
	}
}

func sleepUntil(at time.Duration) listed { return listed{"hrtimer_wakeup", at, 50 * time.Microsecond} }

func TestALongTimerStaysLongAsItNears(t *testing.T) {
	g := newFakeGuest(t)
	for _, now := range []time.Duration{10 * time.Second, 15 * time.Second} {
		g.expect(now, wire.Timers{Next: 16*time.Second - now}, sleepUntil(16*time.Second))
	}
	g.expect(17*time.Second, wire.Timers{})
}

func TestAProgramThatTicksIsKnownByItsSecondTimer(t *testing.T) {
	g := newFakeGuest(t)
	alarm := listed{"it_real_fn", time.Hour, 0}
	g.expect(time.Minute, wire.Timers{Next: time.Second / 2}, sleepUntil(time.Minute+time.Second/2), alarm)
	g.expect(62*time.Second, wire.Timers{Next: time.Hour - 62*time.Second, Ticking: true}, sleepUntil(63*time.Second), alarm)
	// A sleep does not make the ticks after it look long.
	g.uptime = 2 * time.Minute
	g.Woke()
	g.expect(121*time.Second, wire.Timers{Ticking: true}, sleepUntil(122*time.Second))
}

func TestALoopThatSleepsForTheIdleTimeIsNotLate(t *testing.T) {
	g := newFakeGuest(t)
	g.uptime = 100 * time.Millisecond // The loop began its next sleep before init heard of the wake.
	g.Woke()
	g.expect(time.Second, wire.Timers{Next: 9 * time.Second}, sleepUntil(10*time.Second))
}

func TestOnlyTheUsersTimersCount(t *testing.T) {
	newFakeGuest(t).expect(time.Second, wire.Timers{}, listed{"tick_nohz_handler", 2 * time.Second, 0},
		listed{"hrtimer_wakeup", time.Minute, quiet.TimerSlack}, listed{"timerfd_tmrproc", 1<<63 - 1, 0})
}

func TestWorkThatNoThreadShowsKeepsTheGuestAwake(t *testing.T) {
	for _, c := range []struct {
		shares []float64 // of one of its two CPUs, in turn
		busy   bool
	}{{[]float64{0.1}, false}, {[]float64{1, 1, 0.1}, false}, {[]float64{1, 0.9, 2}, true}} {
		g, idle := newFakeGuest(t), 0
		stat := func() {
			g.write(g.proc+"/stat", fmt.Sprintf("cpu  7 0 9 %d 0\ncpu0 1\ncpu1 1\nprocs_blocked 0\n", idle))
		}
		stat()
		g.sleep = func(time.Duration) {
			g.uptime, idle, c.shares = g.uptime+time.Minute, idle+int(6000*(2-c.shares[0])), c.shares[1:]
			stat()
		}
		g.expect(time.Second, wire.Timers{Busy: c.busy})
	}
}

func TestAWaitForADiskKeepsTheGuestAwake(t *testing.T) {
	g := newFakeGuest(t)
	g.write(g.proc+"/stat", "procs_running 1\nprocs_blocked 1\n")
	g.expect(time.Second, wire.Timers{Busy: true})
}

func TestRequests(t *testing.T) {
	g := newFakeGuest(t)
	g.write(filepath.Join(g.requests, stayAwakeDir, "build"), "\ufeff10m\r\n")
	g.write(filepath.Join(g.requests, wakeAtDir, "report"), g.booted.Add(time.Hour).Format("2006-01-02 15:04:05.999999999Z07:00\n"))
	g.expect(9*time.Minute, wire.Timers{Busy: true, Next: 51 * time.Minute})
	g.expect(10*time.Minute, wire.Timers{Next: 50 * time.Minute})
	g.expect(time.Hour, wire.Timers{})
	if left, _ := filepath.Glob(g.requests + "/*/*"); len(left) > 0 {
		t.Errorf("requests that have had their time are still there: %v", left)
	}
	for _, text := range []string{"", "tomorrow", "2030-01-31 09:00"} {
		g.write(filepath.Join(g.requests, stayAwakeDir, "job"), text)
		g.expect(2*time.Hour, wire.Timers{Busy: true})
	}
}

func TestASocketsTimeoutIsFoundThroughItsThread(t *testing.T) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	if err := unix.SetsockoptTimeval(pair[0], unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 400}); err != nil {
		t.Fatal(err)
	}
	socket := os.NewFile(uintptr(pair[0]), "socket")
	defer socket.Close()
	reader := exec.Command("head", "-c1")
	reader.Stdin = socket
	if err := reader.Start(); err != nil {
		t.Fatal(err)
	}
	defer reader.Wait()
	defer unix.Close(pair[1])

	g := newFakeGuest(t)
	process := fmt.Sprint("/proc/", reader.Process.Pid)
	if err := os.Symlink(process, g.proc+process[len("/proc"):]); err != nil {
		t.Fatal(err)
	}
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if call, _ := os.ReadFile(process + "/syscall"); strings.HasPrefix(string(call), "0 0x0 ") {
			break
		}
	}
	g.expect(10*time.Second, wire.Timers{Next: 390 * time.Second})
	g.expect(100*time.Second, wire.Timers{Next: 300 * time.Second})
}

func FuzzParsers(f *testing.F) {
	f.Add(" #0: <0>, hrtimer_wakeup, S:01\n # expires at 9-10 nsecs [in 4 to 5 nsecs]\n")
	f.Add("2030-01-31T09:00:00Z")
	f.Add("cpu  7 0 9 5 0\ncpu0 1\nprocs_blocked 0\n")
	f.Fuzz(func(t *testing.T, text string) {
		if l := parseStat(text); l.cpus > strings.Count(text, "cpu") {
			t.Errorf("found %+v", l)
		}
		for _, timer := range parseTimerList(text) {
			if timer.left >= never || timer.id == "" {
				t.Errorf("found %+v", timer)
			}
		}
		if at, err := parseRequest(text, time.Now()); err != nil && !at.IsZero() {
			t.Errorf("%v came with the time %v", err, at)
		}
	})
}
