//go:build kvm

package sandbox

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"

	"github.com/torpor/torpor/snapshot"
)

type modelSandbox struct {
	*Sandbox
	ram memory
}

type modelSnapshot struct {
	id  snapshot.ID
	ram memory
}

// world is a home, and a plain model of what it should hold.
type world struct {
	t         *testing.T
	home      *Home
	random    *rand.Rand
	sandboxes []*modelSandbox
	snapshots []modelSnapshot
}

const maxSandboxes, maxSnapshots = 4, 12

func newWorld(t *testing.T, seed uint64) *world {
	w := &world{t: t, home: newHome(t), random: rand.New(rand.NewPCG(seed, 0))}
	w.sandboxes = []*modelSandbox{{create(t, w.home, ""), newMemory()}}
	w.snapshot(w.sandboxes[0])
	return w
}

func pick[T any](w *world, list []T) T { return list[w.random.IntN(len(list))] }

func (w *world) paging() WakeOptions {
	return WakeOptions{Paging: pick(w, []Paging{PagingAuto, PagingMmap, PagingUffd})}
}

func (w *world) write(s *modelSandbox) {
	for range 1 + w.random.IntN(4) {
		first := w.random.IntN(len(s.ram))
		// Few seeds, so that pages are often zeroed, or rewritten with what they held.
		s.ram.fill(w.t, s.Sandbox, first, min(1+w.random.IntN(40), len(s.ram)-first), w.random.Uint32N(6))
	}
}

func (w *world) snapshot(s *modelSandbox) {
	taken, err := s.Snapshot(background, "")
	check(w.t, err)
	if w.snapshots = append(w.snapshots, modelSnapshot{taken.ID, s.ram}); len(w.snapshots) > maxSnapshots {
		w.deleteSnapshot()
	}
}

func (w *world) deleteSnapshot() {
	if i := w.random.IntN(len(w.snapshots)); len(w.snapshots) > 1 {
		check(w.t, w.home.store.Remove(w.snapshots[i].id))
		w.snapshots = slices.Delete(w.snapshots, i, i+1)
	}
}

func (w *world) add(s *Sandbox, ram memory) {
	if w.sandboxes = append(w.sandboxes, &modelSandbox{s, ram}); len(w.sandboxes) > maxSandboxes {
		i := w.random.IntN(len(w.sandboxes))
		w.sandboxes[i].ram.verify(w.t, w.sandboxes[i].Sandbox)
		check(w.t, w.sandboxes[i].Remove(background, true))
		w.sandboxes = slices.Delete(w.sandboxes, i, i+1)
	}
}

func (w *world) rollback(s *modelSandbox) {
	to := pick(w, w.snapshots)
	must(s.Rollback(background, string(to.id), w.paging()))
	s.ram = to.ram
}

// step does one random thing to one sandbox, and returns its name. It reads the sandbox's RAM only
// now and then, so that many snapshots are of guests that have yet to page in.
func (w *world) step() string {
	s := pick(w, w.sandboxes)
	w.write(s)
	op := pick(w, []string{"snapshot", "snapshot", "suspend", "resume", "fork", "restore", "rollback", "kill", "delete", "gc", "read"})
	switch op {
	case "snapshot":
		w.snapshot(s)
	case "suspend", "resume":
		must(s.Suspend(background))
		wantState(w.t, s.Sandbox, Suspended)
		if op == "resume" {
			must(s.Resume(background, w.paging()))
		} else if w.random.IntN(2) == 0 {
			w.snapshot(s)
		}
	case "fork":
		if w.random.IntN(2) == 0 {
			must(s.Suspend(background))
		}
		w.add(must(s.Fork(background, ""))[0], s.ram)
	case "restore":
		from := pick(w, w.snapshots)
		w.add(must(w.home.Restore(background, string(from.id), Options{WakeOptions: w.paging()})), from.ram)
	case "kill":
		check(w.t, syscall.Kill(wantState(w.t, s.Sandbox, Running).PID, syscall.SIGKILL))
		w.rollback(s)
	case "rollback":
		w.rollback(s)
	case "delete":
		w.deleteSnapshot()
	case "gc":
		must(w.home.GC(background, snapshot.GCOptions{DropCaches: w.random.IntN(4) == 0}))
	case "read":
		s.ram.verify(w.t, s.Sandbox)
	}
	return op
}

// verify compares each snapshot with the model byte for byte, and each sandbox by its checksum.
func (w *world) verify() {
	for _, s := range w.snapshots {
		if !bytes.Equal(storedBytes(w.t, w.home, s.id), s.ram.bytes()) {
			w.t.Fatalf("snapshot %s differs from the model", s.id)
		}
	}
	for _, s := range w.sandboxes {
		s.ram.verify(w.t, s.Sandbox)
	}
	if listed := must(w.home.store.List()); len(listed) != len(w.snapshots) {
		w.t.Fatalf("%d snapshots are listed, want %d", len(listed), len(w.snapshots))
	}
	verifyStore(w.t, w.home)
}

func TestRandomLivesMatchAModel(t *testing.T) {
	for seed := range uint64(2) {
		w := newWorld(t, seed)
		for step := range 75 {
			if w.step(); step%25 == 24 {
				w.verify()
			}
		}
	}
}
