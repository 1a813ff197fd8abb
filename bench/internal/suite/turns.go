package suite

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"

	"github.com/torpor/torpor/bench/internal/report"
	"github.com/torpor/torpor/memmap"
	"github.com/torpor/torpor/sandbox"
)

const (
	// changedPages is how many pages of its own memory a guest writes in each turn, at a new place.
	changedPages = 16
	// wakeWritesMiB is the most that a wake may write, and sameCost the ratio of costs that should be equal.
	wakeWritesMiB = 4
	sameCost      = 1.2
	// turnLead is how many times longer Firecracker's turn is to take.
	turnLead = 1.5
)

// A workload is what every guest of the benchmark does. Its shared RAM stands for the recorded guest's.
type workload struct {
	shared, ram int64
	sizes       []int64
	setUp       []string // commands
	trace       []byte   // whole pages, for probe.TraceAddr
	replays     []string // a command for each recorded turn
}

func (r *run) workload() workload {
	w := workload{shared: sized[int64](r, debianRAM, 16*mib), sizes: sized(r, []int64{5 * mib, 500 * mib, 2 * gib}, []int64{mib, 2 * mib})}
	w.ram = w.shared + slices.Max(w.sizes)
	recorded := recordedTurns()
	if r.Tiny {
		recorded = slices.Collect(slices.Chunk(touching(scatter(freePages(w.shared), 24, 4, 4), 4), 32))
	}
	wake := recorded[0]
	w.setUp = []string{freePages(w.shared).fill(1), workingSet(wake)}
	r.notef("A turn is vmmctl resume, two of vmmctl exec, and vmmctl suspend. The wake touches %s.", describePages(wake))
	for _, pages := range recorded[1:] {
		r.notef("One command replays %s.", describePages(pages))
		// The probe guest's wake marks pages as dirty and leaves them as they were, which would favour Torpor.
		pages = slices.Concat(pages, writtenOf(wake))
		w.replays = append(w.replays, fmt.Sprint("replay ", len(w.trace)/4, " ", len(pages)))
		w.trace = must(binary.Append(w.trace, binary.LittleEndian, pages))
	}
	w.trace = append(w.trace, make([]byte, -len(w.trace)&(pageSize-1))...)
	r.notef("The other writes %d pages of the guest's own at a new place.", changedPages)
	return w
}

// A sleeper is a probe guest, of any VMM, that can be put to sleep.
type sleeper interface {
	wake(*watch)
	exec(command string) (output string)
	suspend(*watch)
	// folder has all its files.
	folder() string
}

// An agentLife is a guest with some memory of its own, and what its turns have cost.
type agentLife struct {
	sleeper
	name    string
	own     span
	replays []string
	random  *rand.Rand
	turn    int

	whole        []report.Sample
	wakes, turns report.Series
}

// newAgent gives a guest that is running its own memory, and suspends it.
func (r *run) newAgent(s sleeper, who string, size int64, w workload) *agentLife {
	a := &agentLife{sleeper: s, name: fmt.Sprintf("%s, %d MiB", who, size/mib), own: span{pagesIn(w.shared), pagesIn(size)},
		replays: w.replays, random: rand.New(rand.NewPCG(1, 2))}
	a.exec(a.own.fill(2))
	first := startWatch()
	a.suspend(first)
	r.add(a.side("first suspend", nil), first.Sample)
	return a
}

func (a *agentLife) side(what string, take func() report.Sample) side {
	_, ours := a.sleeper.(*torporSleeper)
	return side{name: a.name + ": " + what, take: take, peer: !ours}
}

func (a *agentLife) timedWake() report.Sample {
	w := startWatch()
	a.wake(w)
	return w.Sample
}

func (a *agentLife) work() {
	a.exec(a.replays[a.turn%len(a.replays)])
	a.exec(span{a.own.first + a.random.Uint32N(a.own.n-changedPages), changedPages}.fill(a.turn + 3))
	a.turn++
}

// takeTurn returns the time of the turn's wake.
func (a *agentLife) takeTurn() report.Sample {
	wake := a.timedWake()
	w := startWatch()
	a.work()
	w.phase("commands")
	a.suspend(w)
	a.whole = append(a.whole, report.Sample{Value: wake.Value + w.Value, Phases: append([]report.Phase{{Name: "wake", Value: wake.Value}}, w.Phases...)})
	return wake
}

// turns is an agent's life: every wake is that of a new snapshot.
func turns(r *run) {
	w := r.workload()
	users := []user{r.self("root")}
	if os.Geteuid() == 0 {
		plain, done := r.plainUser("plain user")
		defer done()
		users = append(users, plain)
	} else {
		r.notef("The other kind of user was left out, which takes root.")
		if users[0].name = "with userfaultfd"; memmap.CanPage() != nil {
			users[0].name = "without userfaultfd"
		}
	}
	// Each user has an agent of each size, and so has Firecracker.
	ours, theirs := make([][]*agentLife, len(users)), []*agentLife(nil)
	for i, u := range users {
		u.buildProbe(w)
		for _, size := range w.sizes {
			s := u.startSleeper(fmt.Sprint("own-", size/mib))
			defer s.kill()
			ours[i] = append(ours[i], r.newAgent(s, u.name, size, w))
		}
	}
	if program, ok := r.install("Firecracker", r.Firecracker); ok {
		for _, size := range w.sizes {
			s := r.bootSleeper(program, fmt.Sprint("firecracker-", size/mib), w)
			defer s.close()
			theirs = append(theirs, r.newAgent(s, "Firecracker", size, w))
		}
	}

	var slowest, growth float64
	for _, cold := range []bool{false, true} {
		cache := r.takeTurns(append(slices.Concat(ours...), theirs...), cold)
		for i, agents := range ours {
			growth = max(growth, agents[len(agents)-1].wakes.P50/agents[0].wakes.P50)
			lead := math.Inf(1)
			for size, a := range agents {
				if slowest = max(slowest, a.wakes.P99); theirs != nil {
					lead = min(lead, theirs[size].turns.P50/a.turns.P50)
				}
			}
			if theirs != nil {
				r.atLeast(fmt.Sprintf("a whole turn, Firecracker over `vmmctl`: %s, %s, worst size", users[i].name, cache), lead, turnLead, "×")
			}
		}
	}
	r.atMost("a wake, worst p99", slowest, promisedMS, "ms")
	r.atMost("a wake with the most memory over the least, worst case", growth, sameCost, "×")
	r.judgeWrites(slices.Concat(ours...))
	if theirs != nil {
		requireSameRAM(ours[0][0], theirs[0], freePages(w.shared))
	}
	if memmap.CanPage() == nil { // Left to itself, it too would map the RAM of a sandbox that wakes so often.
		ours[0][1].sleeper.(*torporSleeper).asked = sandbox.PagingUffd
	}
	for _, agents := range ours {
		r.firstWakeOverTenth(agents[1])
	}
}

// takeTurns has the agents take their turns in rotation, and leaves none out. It returns the name of the cache's state.
func (r *run) takeTurns(agents []*agentLife, cold bool) (cache string) {
	cache, rounds := "warm", r.rounds(100)
	if cold {
		cache, rounds = "cold", max(2, rounds/6)
	}
	var sides []side
	for _, a := range agents {
		a.whole = nil
		sides = append(sides, a.side("wake, "+cache, func() report.Sample {
			if cold {
				evict(a.folder())
			}
			return a.takeTurn()
		}))
	}
	for i, wakes := range r.interleaveExactly(rounds, sides...) {
		a := agents[i]
		a.wakes, a.turns = wakes, r.add(a.side("whole turn, "+cache, nil), a.whole...)
	}
	return cache
}

func (r *run) judgeWrites(agents []*agentLife) {
	var most float64
	for _, a := range agents {
		wrote := a.sleeper.(*torporSleeper).wrote
		r.add(side{name: a.name + ": written by a wake", unit: "MiB"}, wrote...)
		for _, sample := range wrote {
			most = max(most, sample.Value)
		}
	}
	if most > 0 { // a filesystem in RAM counts none
		r.atMost("the most that a wake wrote", most, wakeWritesMiB, "MiB")
	}
}

// requireSameRAM fails unless two guests that took the same turns have kept the same changes.
func requireSameRAM(a, b *agentLife, area span) {
	var sums []string
	for _, guest := range []*agentLife{a, b} {
		guest.timedWake()
		sums = append(sums, guest.exec(fmt.Sprint("sum ", area.first, " ", area.n)))
		guest.suspend(startWatch())
	}
	if sums[0] != sums[1] {
		check(fmt.Errorf("%s and %s differ after the same turns", a.name, b.name))
	}
}

// firstWakeOverTenth wakes each of some sleeps ten times. All but the last are undone, which leaves it asleep as it was.
func (r *run) firstWakeOverTenth(a *agentLife) {
	s := a.sleeper.(*torporSleeper)
	var first, tenth []report.Sample
	for range min(r.rounds(7), 7) { // each takes eleven wakes
		evict(a.folder())
		first = append(first, a.timedWake())
		for range 8 {
			s.undoWake()
			a.timedWake()
		}
		s.undoWake()
		evict(a.folder())
		tenth = append(tenth, a.timedWake())
		a.work()
		a.suspend(startWatch())
	}
	ratio := r.add(a.side("first wake, cold", nil), first...).P50 / r.add(a.side("tenth wake, cold", nil), tenth...).P50
	r.atMost(fmt.Sprintf("a snapshot's first wake over its tenth, cold: %s, by %s", s.name, s.paging), ratio, sameCost, "×")
}
