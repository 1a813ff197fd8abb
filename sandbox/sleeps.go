package sandbox

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/torpor/torpor/memmap"
	"github.com/torpor/torpor/snapshot"
)

// owner names the sandbox to the store. It changes whenever the machine stops being the continuation of what it was.
func (id identity) owner() string { return id.ID + "/" + strconv.Itoa(id.Epoch) }

// references returns the snapshots that the locked sandbox depends on.
func (s *Sandbox) references(r *record) []snapshot.ID {
	origin, _ := s.dir.Origin() // if it is unknown, gc frees it
	return []snapshot.ID{r.Snapshot, origin}
}

// supersede brings the stopped sandbox's unpacked RAM from one of former to r.Snapshot, so
// that its wake has none to unpack, and frees the sleeps among them.
func (s *Sandbox) supersede(ctx context.Context, r *record, former []snapshot.ID) {
	drop := sync.OnceFunc(func() { s.dropSleeps(ctx, r, former) })
	defer drop()
	// With userfaultfd a wake needs no such file, but is quicker for it.
	create := memmap.CanPage() != nil || s.wakesSoon(r, former, time.Now())
	// If this fails, the wake unpacks it, or says why it cannot.
	_ = s.home.store.CarryRAM(ctx, snapshot.Carry{To: r.Snapshot, From: former, Create: create, Meanwhile: drop})
}

// soon is how near a wake must be to be worth the disk space of unpacked RAM.
const soon = 5 * time.Minute

// wakesSoon reports whether a sandbox has an alarm that is near, or is new, or was last saved a short while ago.
func (s *Sandbox) wakesSoon(r *record, former []snapshot.ID, now time.Time) bool {
	if alarm := r.asleep().WakeAt; !alarm.IsZero() && alarm.Sub(now) < soon {
		return true
	}
	if r.Remote != "" { // It may well wake on another host.
		return false
	}
	return now.Sub(r.Created) < soon || slices.ContainsFunc(former, func(id snapshot.ID) bool {
		info, err := s.home.store.Describe(id)
		return err == nil && now.Sub(info.Created) < soon
	})
}

// dropSleeps frees the sleeps among former, now that the locked sandbox depends on r.Snapshot alone.
// The operation that it follows has succeeded, so a failure is only a warning.
func (s *Sandbox) dropSleeps(ctx context.Context, r *record, former []snapshot.ID) {
	if err := s.home.store.DropSleeps(ctx, r.Snapshot, former...); err != nil && ctx.Err() == nil {
		s.home.config.Progress(fmt.Sprintf("%s: its previous sleep is left for gc: %v", s.name, err))
	}
}
