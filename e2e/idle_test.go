//go:build linuxguest

package e2e

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/keeper/keepertest"
	"github.com/torpor/torpor/sandbox"
)

var (
	drowsy = sandbox.IdlePolicy{Idle: time.Second}
	// restless is for programs that tick, whose other timers cannot be seen.
	restless = sandbox.IdlePolicy{Idle: time.Second, Slack: 8 * time.Second}
)

// sideBySide runs subtests side by side, whatever -parallel says: they do little but wait.
func sideBySide(t *testing.T, tests map[string]func(*testing.T)) {
	var all sync.WaitGroup
	for name, test := range tests {
		all.Go(func() { t.Run(name, test) })
	}
	all.Wait()
}

// awaitSleep returns the description of a sandbox once it is in an idle sleep.
func awaitSleep(t *testing.T, s *sandbox.Sandbox) (info sandbox.Info) {
	t.Helper()
	eventually(t, "the sandbox sleeps", func() bool {
		info = inspect(t, s)
		return info.Sleep == sandbox.SleepIdle && info.PID == 0
	})
	return info
}

// mockModel is a model's server for one sandbox. It answers a sandbox that has an idle time only once that sleeps.
type mockModel struct {
	sandbox atomic.Pointer[sandbox.Sandbox]
	calls   atomic.Int32
}

func (m *mockModel) think(ctx context.Context) {
	for ctx.Err() == nil {
		if info, err := m.sandbox.Load().Info(); err != nil || info.Idle == sandbox.Never || info.Sleep == sandbox.SleepIdle {
			return
		}
		time.Sleep(200 * time.Millisecond)
	}
}

func (m *mockModel) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	io.Copy(io.Discard, r.Body)
	switch r.URL.Path {
	case "/hung":
		<-r.Context().Done()
	case "/slow":
		m.think(r.Context())
		fmt.Fprintln(w, "round", r.FormValue("round"))
	case "/v1/messages":
		if m.calls.Add(1) == 1 {
			w.Header().Set("Retry-After", "8")
			http.Error(w, `{"type": "error", "error": {"type": "rate_limit_error", "message": "wait"}}`, http.StatusTooManyRequests)
			return
		}
		m.think(r.Context())
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"id": "1", "type": "message", "role": "assistant", "model": "mock", "stop_reason": "end_turn",
			"content": [{"type": "text", "text": "answered at try %d"}], "usage": {"input_tokens": 1, "output_tokens": 1}}`, m.calls.Load())
	}
}

// runAgent runs a command that has a model at $MODEL. It returns its output, whether a timer woke its
// sandbox, and how far off the furthest alarm was.
func runAgent(t *testing.T, opts sandbox.Options, args ...string) (out string, wokenByTimer bool, furthest time.Duration) {
	model := new(mockModel)
	server := httptest.NewServer(model)
	defer server.Close()
	defer server.CloseClientConnections()
	rule, addr := viaGateway(server.Listener)
	opts.Egress = []string{rule}
	s := create(t, opts)
	model.sandbox.Store(s)

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	var watching sync.WaitGroup
	watching.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
			info, _ := s.Info()
			wokenByTimer = wokenByTimer || info.WokenBy == sandbox.WokenByTimer
			if info.WakeAt != nil {
				furthest = max(furthest, time.Until(*info.WakeAt))
			}
		}
	})
	var text bytes.Buffer
	exit, err := s.Exec(ctx, sandbox.Command{Args: args, Env: []string{"MODEL=http://" + addr}, Streams: sandbox.Streams{Stdout: &text, Stderr: &text}})
	cancel()
	watching.Wait()
	if err != nil || exit.Code != 0 {
		t.Errorf("status %d, %v: %s", exit.Code, err, &text)
	}
	return text.String(), wokenByTimer || inspect(t, s).WokenBy == sandbox.WokenByTimer, furthest
}

func TestLongAgentsSleepThroughTheirWaitsAndCannotTell(t *testing.T) {
	programs := programsTemplate(t)
	agent := func(template string, policy sandbox.IdlePolicy, want string, args ...string) func(*testing.T) {
		return func(t *testing.T) {
			if file, isSource := strings.CutPrefix(args[len(args)-1], "@"); isSource {
				source, err := os.ReadFile("testdata/agents/" + file)
				check(t, err)
				args[len(args)-1] = string(source)
			}
			run := func(policy sandbox.IdlePolicy) func(*testing.T) {
				return func(t *testing.T) {
					got, woken, _ := runAgent(t, sandbox.Options{Template: template, IdlePolicy: policy}, args...)
					if got != want || woken != (policy.Idle > 0) {
						t.Errorf("printed %q, want %q; woken by a timer: %v", got, want, woken)
					}
				}
			}
			sideBySide(t, map[string]func(*testing.T){"awake": run(sandbox.IdlePolicy{Idle: sandbox.Never}), "asleep": run(policy)})
		}
	}
	// The rig has one CPU. Those that compute for long go by themselves, or the others would never find it free.
	t.Run("backoff", agent(programs, drowsy, "answered at try 2\n", "python3", "-c", "@backoff.py"))
	t.Run("node", agent(programs, restless, "round node\nnode\n", "node", "-e", "@agent.js"))
	sideBySide(t, map[string]func(*testing.T){
		"shell":    agent(programs, drowsy, "round 1\nround 2\n", "bash", "-c", "@loop.sh"),
		"timeouts": agent(programs, drowsy, "timed out\nthread\nasyncio\n", "python3", "-c", "@timeouts.py"),
		// Go's client sends TCP keep-alives while it waits.
		"go":         agent("base", drowsy, "round go\nruntime\n", "sh", "-c", tool+` http-get "$MODEL/slow?round=go" 300ms && `+tool+" wait 6 runtime"),
		"go's timer": everyKind("runtime"),
	})
}

func TestLongCronTicksEachMinute(t *testing.T) {
	s := create(t, sandbox.Options{Template: programsTemplate(t), IdlePolicy: drowsy})
	sh(t, s, `mkfifo /tmp/ticks; echo '* * * * * root date +\%s >/tmp/ticks' >/etc/cron.d/tick; cron`)
	id, err := s.Start(t.Context(), sandbox.Command{Args: []string{"sh", "-c", "head -n 2 <>/tmp/ticks"}})
	check(t, err)
	if info := awaitSleep(t, s); info.WakeAt == nil || time.Until(*info.WakeAt) > 61*time.Second {
		t.Fatalf("the alarm is for %v", info.WakeAt)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	var out bytes.Buffer
	_, err = s.Attach(ctx, id, sandbox.Streams{Stdout: &out})
	check(t, err)
	var first, second int64
	if _, err := fmt.Sscan(out.String(), &first, &second); err != nil || second/60 != first/60+1 {
		t.Errorf("cron ticked at %q", &out)
	}
}

// everyKind waits on timers of these kinds, and checks that no alarm is later than they are.
func everyKind(kinds ...string) func(*testing.T) {
	return func(t *testing.T) {
		got, woken, furthest := runAgent(t, sandbox.Options{IdlePolicy: drowsy}, append([]string{tool, "wait", "7"}, kinds...)...)
		// Had a timer been missed, the alarm would be for the Go runtime's own, a minute off.
		if strings.Join(strings.Fields(got), " ") != strings.Join(kinds, " ") || !woken || furthest > 7*time.Second {
			t.Errorf("printed %q; woken by a timer: %v; an alarm was %v off", got, woken, furthest)
		}
	}
}

func TestIdleSleep(t *testing.T) {
	sideBySide(t, map[string]func(*testing.T){
		"sleeps and time-outs": everyKind("nanosleep", "date", "poll", "futex"),
		"timers":               everyKind("timerfd", "posix", "alarm", "socket"),
		"no timer":             testNoTimerNoAlarm,
		"requests":             testGuestHoldsOffSleepAndAsksToBeWoken,
		"commands":             testWaitingCommandsLetTheSandboxSleep,
		"stopped caller":       testACallerThatMissedAWakeStillGetsItsOutput,
	})
	t.Run("download", testADownloadIsNotPutToSleep)
}

func testNoTimerNoAlarm(t *testing.T) {
	s := create(t, sandbox.Options{IdlePolicy: drowsy})
	for _, command := range []string{"true", "agentmem remember 'no timer of its own'"} {
		sh(t, s, command)
		if info := awaitSleep(t, s); info.WakeAt != nil {
			t.Errorf("after %q, it is to be woken in %v", command, time.Until(*info.WakeAt))
		}
	}
}

func testGuestHoldsOffSleepAndAsksToBeWoken(t *testing.T) {
	s := create(t, sandbox.Options{IdlePolicy: drowsy})
	began := time.Now()
	exit, err := s.Exec(t.Context(), sandbox.Command{User: "1000", Args: []string{"sh", "-c", "echo 10s >/run/torpor/stay-awake/job && echo 1h >/run/torpor/wake-at/job"}})
	if err != nil || exit.Code != 0 {
		t.Fatal(exit, err)
	}
	info := awaitSleep(t, s)
	// The guest's clock may be behind by as long as its wake took.
	if time.Since(began) < 7*time.Second || info.WakeAt == nil || info.WakeAt.Sub(began.Add(time.Hour)).Abs() > time.Minute {
		t.Errorf("it slept after %v, until %v", time.Since(began), info.WakeAt)
	}
}

func testWaitingCommandsLetTheSandboxSleep(t *testing.T) {
	s := create(t, sandbox.Options{IdlePolicy: drowsy})
	input, typed := io.Pipe()
	var out bytes.Buffer
	var running sync.WaitGroup
	running.Go(func() {
		exit, err := s.Exec(t.Context(), sandbox.Command{Args: []string{"cat"}, Streams: sandbox.Streams{Stdin: input, Stdout: &out}})
		if err != nil || exit.Code != 0 || out.String() != "one\ntwo\n" {
			t.Errorf("cat printed %q, and ended with %+v, %v", &out, exit, err)
		}
	})
	for _, line := range []string{"one\n", "two\n"} {
		asleep := awaitSleep(t, s).Snapshot
		io.WriteString(typed, line)
		eventually(t, "the input has woken the sandbox", func() bool { return inspect(t, s).Snapshot != asleep })
	}
	typed.Close()
	running.Wait()

	exit, err := s.Exec(t.Context(), sandbox.Command{Args: []string{"sleep", "3600"}, Timeout: 10 * time.Second})
	if woken := inspect(t, s).WokenBy; err != nil || !exit.TimedOut || woken != sandbox.WokenByTimer {
		t.Errorf("a command with a time-out ended with %+v, %v, after a wake by %s", exit, err, woken)
	}
}

func testACallerThatMissedAWakeStillGetsItsOutput(t *testing.T) {
	s := create(t, sandbox.Options{IdlePolicy: drowsy})
	var out bytes.Buffer
	caller := hostShell(t, `exec vmmctl exec "$1" -- sh -c 'sleep 12; echo done'`, s.Name())
	caller.Stdout = &out
	check(t, caller.Start())
	eventually(t, "it sleeps with an alarm", func() bool { return inspect(t, s).WakeAt != nil })
	check(t, caller.Process.Signal(syscall.SIGSTOP))
	eventually(t, "it sleeps with none", func() bool { return awaitSleep(t, s).WakeAt == nil })
	check(t, caller.Process.Signal(syscall.SIGCONT))
	defer time.AfterFunc(5*time.Minute, func() { caller.Process.Kill() }).Stop()
	if err := caller.Wait(); err != nil || out.String() != "done\n" {
		t.Errorf("printed %q, %v", &out, err)
	}
}

func TestLongTicksNeitherKeepAwakeNorStarve(t *testing.T) {
	s := create(t, sandbox.Options{Template: programsTemplate(t), IdlePolicy: sandbox.IdlePolicy{Idle: 3 * time.Second, Slack: restless.Slack}})
	sh(t, s, `redis-server --daemonize yes --save '' >/dev/null
		bash -c 'while ! read -t 1; do echo $EPOCHSECONDS >>/tmp/ticks; done' <>/dev/ptmx >/dev/null 2>&1 &`)
	var began time.Time
	for range 3 {
		info := awaitSleep(t, s)
		if began = time.Now(); info.WakeAt == nil || time.Until(*info.WakeAt) > restless.Slack {
			t.Fatalf("the alarm is for %v", info.WakeAt)
		}
		eventually(t, "it has taken a breath", func() bool { return inspect(t, s).Snapshot != info.Snapshot })
	}
	woken := inspect(t, s).WokenBy
	ticks := strings.Fields(sh(t, s, "cat /tmp/ticks"))
	// The last tick may have come with this command's own wake, and the one before it cannot.
	if tick, _ := strconv.ParseInt(ticks[len(ticks)-2], 10, 64); woken != sandbox.WokenByTimer || tick < began.Unix()-5 {
		t.Errorf("woken by %s; the last sleep began at %d, and the ticks are %v", woken, began.Unix(), ticks)
	}
}

func testADownloadIsNotPutToSleep(t *testing.T) {
	l := listenOnLoopback(t)
	rule, addr := viaGateway(l)
	s := create(t, sandbox.Options{Egress: []string{rule}, IdlePolicy: sandbox.IdlePolicy{Idle: sandbox.Never}})
	_, err := s.Start(t.Context(), sandbox.Command{Args: []string{"sh", "-c", tool + " tcp-read " + addr + " >/dev/null"}})
	check(t, err)
	conn, err := l.Accept()
	check(t, err)
	defer conn.Close()
	pid := inspect(t, s).PID
	for i := range 50 {
		_, err := conn.Write([]byte("a slow download"))
		check(t, err)
		if time.Sleep(200 * time.Millisecond); i == 0 {
			check(t, s.Update(t.Context(), sandbox.Changes{IdlePolicy: sandbox.IdlePolicy{Idle: 3 * time.Second}}))
		}
	}
	if now := inspect(t, s).PID; now != pid {
		t.Errorf("the sandbox's process went from %d to %d", pid, now)
	}
	awaitSleep(t, s)
}

func TestLongSleepOutlivesItsKeeper(t *testing.T) {
	const month = 30 * 24 * time.Hour
	s := create(t, sandbox.Options{Template: programsTemplate(t), IdlePolicy: drowsy})
	uptime := func() time.Duration {
		seconds, err := time.ParseDuration(strings.Fields(sh(t, s, "cat /proc/uptime"))[0] + "s")
		check(t, err)
		return seconds
	}
	before := uptime()
	// GNU sleep would split a wait of more than 24 days.
	id, err := s.Start(t.Context(), sandbox.Command{Args: []string{"sh", "-c", "sleep 20d; echo a month"}})
	check(t, err)
	if info := awaitSleep(t, s); info.WakeAt == nil || (time.Until(*info.WakeAt)-20*24*time.Hour).Abs() > time.Minute {
		t.Fatalf("the alarm is for %v", info.WakeAt)
	}
	// Another waits on a connection, which ends with the keeper.
	l := listenOnLoopback(t)
	rule, addr := viaGateway(l)
	reader := create(t, sandbox.Options{Egress: []string{rule}, IdlePolicy: drowsy})
	reading := startTool(t, reader, "tcp-read", addr)
	conn, err := l.Accept()
	check(t, err)
	defer conn.Close()
	awaitSleep(t, reader)

	keepertest.Stop(t, home.Dir())
	check(t, keepertest.SetAlarm(home.Dir(), s.Name(), time.Now().Add(-month), time.Now().Add(-24*time.Hour)))
	create(t, sandbox.Options{}) // Whatever next uses the home starts a keeper.
	eventually(t, "its alarm has woken it", func() bool { return inspect(t, s).WokenBy == sandbox.WokenByTimer })
	expectOutcome(t, s, id, 0, "a month")
	eventually(t, "the reader has been woken", func() bool { return inspect(t, reader).WokenBy == sandbox.WokenByNetwork })
	expectOutcome(t, reader, reading, 1, "connection reset")
	if slept := uptime() - before; (slept - month).Abs() > 10*time.Minute {
		t.Errorf("the boot clock moved on by %v", slept)
	}
	if complaint := regexp.MustCompile(`(?i).*(lockup|stall|hung|unstable|WARNING:|BUG:).*`).FindString(sh(t, s, "dmesg | sed -n '/^\\[[0-9]\\{7\\}/p'")); complaint != "" {
		t.Errorf("the kernel logged: %s", complaint)
	}
}
