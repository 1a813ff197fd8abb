//go:build kvm

package sandbox

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/torpor/torpor/memmap"
	"github.com/torpor/torpor/snapshot"
)

func TestMappedRAMIsUnpackedOnceInASandboxsLife(t *testing.T) {
	h := newHome(t)
	s, m := create(t, h, "box"), newMemory()
	m.fill(t, s, 100, 1500, 2)
	must(s.Suspend(background))
	var first *os.File // it stays open, so that no other file can get its inode
	var fork *Sandbox
	var forked memory
	for turn := range 8 {
		must(s.Resume(background, WakeOptions{Paging: PagingMmap}))
		m.verify(t, s)
		paths := must(filepath.Glob(filepath.Join(h.dir, "store", "cache", "*.carried")))
		if len(paths) != 1 {
			t.Fatalf("in turn %d the cache has %v", turn, paths)
		}
		if turn == 0 {
			first = must(os.Open(paths[0]))
			defer first.Close()
		} else if !os.SameFile(must(first.Stat()), must(os.Stat(paths[0]))) {
			t.Fatalf("turn %d unpacked the RAM again", turn)
		}
		m.fill(t, s, 50+250*turn, 30, uint32(turn%3)) // zeros too
		if turn == 1 {
			must(s.Snapshot(background, "awake"))
		}
		must(s.Suspend(background))
		if turn == 2 {
			fork, forked = must(s.Fork(background, "fork"))[0], m
		} else if turn == 4 {
			must(s.Snapshot(background, "asleep"))
		}
	}
	forked.verify(t, fork)
	verifyStore(t, h)
}

func TestRAMIsUnpackedAheadOfANearWake(t *testing.T) {
	h := newHome(t)
	s, m := create(t, h, "box"), newMemory()
	m.fill(t, s, 100, 1500, 2)
	must(s.SleepWhenIdle(background, IdlePolicy{Idle: 100 * time.Millisecond}))
	r, now := *must(s.read()), time.Now()
	old, later := r, now.Add(time.Hour)
	old.Created = now.Add(-time.Hour)
	ringing := func(at time.Time) record {
		changed := r
		changed.Sleep.WakeAt = at
		return changed
	}
	for name, c := range map[string]struct {
		r    record
		now  time.Time
		want bool
	}{
		"new":            {r, now, true},
		"saved just now": {old, now, true},
		"long unsaved":   {r, later, false},
		"near alarm":     {ringing(later.Add(time.Minute)), later, true},
		"far alarm":      {ringing(later.Add(time.Hour)), later, false},
	} {
		if got := s.wakesSoon(&c.r, []snapshot.ID{r.Snapshot, ""}, c.now); got != c.want {
			t.Errorf("%s: wakesSoon = %v", name, got)
		}
	}
	carried := func() []string { return must(filepath.Glob(filepath.Join(h.dir, "store", "cache", "*.carried"))) }
	if len(carried()) != 1 {
		t.Fatalf("the cache has %v", carried())
	}
	check(t, os.Remove(carried()[0]))
	for _, alarm := range []time.Duration{time.Hour, time.Minute} {
		old.Sleep.WakeAt = time.Now().Add(alarm)
		s.supersede(background, &old, nil)
		if unpacked, want := len(carried()) > 0, alarm == time.Minute || memmap.CanPage() != nil; unpacked != want {
			t.Errorf("with an alarm in %v, unpacked = %v", alarm, unpacked)
		}
	}
	if woke := must(s.Resume(background, WakeOptions{})); woke.Paging != PagingMmap {
		t.Errorf("it woke by %s", woke.Paging)
	}
	m.verify(t, s)
}
