package remote

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/torpor/torpor/snapshot/remote/internal/bucket"
)

func (h *host) acquire(c Claim) *Lease {
	h.t.Helper()
	lease, _, err := h.Acquire(h.t.Context(), c)
	check(h.t, err)
	return lease
}

func (h *host) publishNew(name string, s state) {
	h.t.Helper()
	check(h.t, h.acquire(Claim{Name: name, New: true}).Publish(h.t.Context(), h.store, s.id, []byte(`{"a":1}`), nil))
}

func (h *host) resume(name string, want state) *Lease {
	h.t.Helper()
	for {
		lease, sb, err := h.Acquire(h.t.Context(), Claim{Name: name, Holder: h.dir})
		if errors.Is(err, ErrHeld) && h.config.LeaseTTL < time.Second {
			time.Sleep(10 * time.Millisecond)
			continue
		}
		check(h.t, err)
		info, err := lease.Link(h.t.Context(), h.store)
		if check(h.t, err); info.ID != want.id || sb.Snapshot != want.id {
			h.t.Fatalf("resumed %+v as %+v, want %s", sb, info, want.id)
		}
		check(h.t, h.read(want))
		return lease
	}
}

func TestOneOfManyWins(t *testing.T) {
	c := newPlace(t)
	a := newHost(t, c)
	a.publishNew("box", a.first(page))
	var hosts [4]*host
	for i := range hosts {
		hosts[i] = newHost(t, c)
	}
	var token uint64
	for range 3 {
		// All have read that the lease is free before any of them writes.
		var gates []gate
		var results []<-chan error
		winners := make(chan *Lease, len(hosts))
		for i, h := range hosts {
			gates = append(gates, h.stopAt("put", sandboxFolder))
			results = append(results, background(func() error {
				lease, _, err := h.Acquire(t.Context(), Claim{Name: "box", Holder: fmt.Sprint("host ", i)})
				if err == nil {
					winners <- lease
				}
				return err
			}))
		}
		for _, g := range gates {
			<-g.reached
		}
		for _, g := range gates {
			close(g.opened)
		}
		for _, result := range results {
			if err := <-result; err != nil {
				wantError(t, err, ErrHeld)
			}
		}
		if len(winners) != 1 {
			t.Fatalf("%d hosts won", len(winners))
		}
		winner := <-winners
		if winner.Token() <= token {
			t.Fatalf("token %d follows %d", winner.Token(), token)
		}
		token = winner.Token()
		check(t, winner.Release(t.Context()))
	}
}

func TestHostThatWasCutOffCannotOverwriteItsSuccessor(t *testing.T) {
	c := newPlace(t)
	c.LeaseTTL = 300 * time.Millisecond
	a, b := newHost(t, c), newHost(t, c)
	s := a.first(mib)
	a.publishNew("box", s)
	old := a.resume("box", s)
	stale := a.commit(s, 0, noise(page))

	a.intercept(func(context.Context, string, string, func() error) error { return errors.New("network is down") })
	wantError(t, old.Keep(t.Context(), time.Now()), ErrLeaseLost, "not renewed")
	successor := b.resume("box", s)
	a.intercept(nil)
	wantError(t, old.Renew(t.Context()), ErrLeaseLost, b.dir)
	wantError(t, old.Publish(t.Context(), a.store, stale.id, nil, nil), ErrLeaseLost)

	newer := b.commit(s, 0, noise(page))
	check(t, successor.Publish(t.Context(), b.store, newer.id, nil, nil))
	check(t, successor.Publish(t.Context(), b.store, newer.id, nil, nil))
	wantError(t, old.Publish(t.Context(), a.store, stale.id, nil, nil), ErrLeaseLost)
	wantError(t, old.Release(t.Context()), ErrLeaseLost)
	b.gc()
	newHost(t, c).resume("box", newer)
}

// The last write is already on its way when the lease changes hands.
func TestDelayedPublishIsFenced(t *testing.T) {
	c := newPlace(t)
	c.LeaseTTL = time.Hour
	a, b := newHost(t, c), newHost(t, c)
	s := a.first(page)
	a.publishNew("box", s)
	old, stale := a.resume("box", s), a.commit(s, 0, noise(page))
	head := a.stopAt("put", headFolder)
	published := background(func() error { return old.Publish(t.Context(), a.store, stale.id, nil, nil) })
	<-head.reached
	last := a.stopAt("put", sandboxFolder)
	close(head.opened)
	<-last.reached
	check(t, b.acquire(Claim{Name: "box", Force: true}).Release(t.Context()))
	close(last.opened)
	wantError(t, <-published, ErrLeaseLost)
	b.resume("box", s)
}

func TestKeepNoticesATakeover(t *testing.T) {
	c := newPlace(t)
	c.LeaseTTL = time.Hour
	a, b := newHost(t, c), newHost(t, c)
	a.publishNew("box", a.first(page))
	lease := a.acquire(Claim{Name: "box"})
	renewal := a.stopAt("put", sandboxFolder)
	kept := background(func() error { return lease.Keep(t.Context(), time.Now().Add(-c.LeaseTTL/5)) })
	<-renewal.reached
	b.acquire(Claim{Name: "box", Force: true})
	close(renewal.opened)
	wantError(t, <-kept, ErrLeaseLost)
}

func TestLifeOfAName(t *testing.T) {
	c := newPlace(t)
	a := newHost(t, c)
	s := a.first(page)
	a.publishNew("box", s)
	refused := func(c Claim, is error, why string) {
		t.Helper()
		_, _, err := a.Acquire(t.Context(), c)
		wantError(t, err, is, why)
	}
	refused(Claim{Name: "box", New: true}, nil, "another sandbox of that name")
	refused(Claim{Name: "other"}, ErrNotFound, "other")
	refused(Claim{Name: "../torpor.json", New: true}, nil, "bad name")
	lease := a.acquire(Claim{Name: "box", Holder: "alpha"})
	refused(Claim{Name: "box"}, ErrHeld, "alpha holds")
	check(t, lease.Park(t.Context()))
	refused(Claim{Name: "box"}, ErrHeld, "asleep on alpha")
	if list, err := a.Sandboxes(t.Context()); err != nil || len(list) != 1 || list[0].Holder != "alpha" || string(list[0].Spec) != `{"a":1}` {
		t.Errorf("Sandboxes = %+v, %v", list, err)
	}

	wantError(t, a.RemoveSandbox(t.Context(), "box", false), ErrHeld)
	check(t, a.RemoveSandbox(t.Context(), "box", true))
	wantError(t, lease.Renew(t.Context()), ErrLeaseLost)
	wantError(t, a.RemoveSandbox(t.Context(), "box", true), ErrNotFound)
	refused(Claim{Name: "box"}, ErrNotFound, "box")
	if a.gc(); len(a.objects(dataFolder)) > 0 {
		t.Errorf("gc left %v", a.objects(dataFolder))
	}
	again := a.acquire(Claim{Name: "box", New: true})
	if again.Token() <= lease.Token() {
		t.Errorf("token %d was granted twice", again.Token())
	}

	// Its host goes for good before it has published anything.
	check(t, again.Park(t.Context()))
	check(t, a.RemoveSandbox(t.Context(), "box", true))
	a.acquire(Claim{Name: "box", New: true})
}

func TestARenewalDoesNotDefeatForce(t *testing.T) {
	c := newPlace(t)
	a, b := newHost(t, c), newHost(t, c)
	a.publishNew("box", a.first(page))
	lease := a.acquire(Claim{Name: "box"})
	takeover := b.stopAt("put", sandboxFolder)
	taken := background(func() error {
		_, _, err := b.Acquire(t.Context(), Claim{Name: "box", Force: true})
		return err
	})
	<-takeover.reached
	check(t, lease.Renew(t.Context()))
	close(takeover.opened)
	check(t, <-taken)
	wantError(t, lease.Renew(t.Context()), ErrLeaseLost)
}

// careless is a store that ignores one kind of condition.
type careless struct {
	bucket.Bucket
	ignoresAbsent bool
}

func (b careless) Put(ctx context.Context, key string, data []byte, over bucket.Version) error {
	if (over == bucket.Absent) == b.ignoresAbsent {
		over = bucket.Any
	}
	return b.Bucket.Put(ctx, key, data, over)
}

func TestStoreThatIgnoresConditionsIsRefused(t *testing.T) {
	for _, ignoresAbsent := range []bool{true, false} {
		a := newHost(t, newPlace(t))
		a.real = careless{a.real, ignoresAbsent}
		_, _, err := a.Acquire(t.Context(), Claim{Name: "box", New: true})
		wantError(t, err, ErrNoConditionalWrites)
	}
}
