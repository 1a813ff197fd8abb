package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/vm/client"
	"github.com/torpor/torpor/internal/vm/proto"
	"github.com/torpor/torpor/snapshot"
)

// Snapshot is a snapshot that was just taken, and what it cost.
type Snapshot struct {
	snapshot.Info
	// Pause is how long the guest was stopped, and Total how long until the snapshot was durable.
	Pause, Total time.Duration
	// Pages counts the pages of RAM and disk that had to be looked at.
	Pages int64
}

// Snapshot saves one instant of the sandbox, and returns once that is durable. A running sandbox
// keeps running, also if it fails; a suspended one is not woken. tag may be empty.
func (s *Sandbox) Snapshot(ctx context.Context, tag string) (taken Snapshot, err error) {
	began := time.Now()
	if tag != "" {
		if err := snapshot.CheckTag(tag); err != nil {
			return taken, invalid{err}
		}
	}
	err = s.locked(ctx, func(r *record, status client.Status) (err error) {
		meta := snapshot.Meta{Sandbox: s.name, Tag: tag}
		if taken, err = s.capture(ctx, r, status, meta, client.RunOn); errors.Is(err, errSuspended) {
			taken.Info, err = s.recommit(ctx, r, meta)
		}
		return err
	})
	taken.Total = time.Since(began)
	return taken, err
}

// Suspend saves the sandbox and ends its process, so that it costs only storage. If it fails, the
// sandbox runs on. Using the sandbox wakes it. Until then the guest's timers stand still, also
// if it was in an idle sleep.
func (s *Sandbox) Suspend(ctx context.Context) (taken Snapshot, err error) {
	began := time.Now()
	err = s.locked(ctx, func(r *record, status client.Status) (err error) {
		taken, err = s.suspend(ctx, r, status)
		return err
	})
	taken.Total = time.Since(began)
	return taken, err
}

func (s *Sandbox) suspend(ctx context.Context, r *record, status client.Status) (taken Snapshot, err error) {
	if taken, err = s.stop(ctx, r, status, client.Suspend); !errors.Is(err, errSuspended) {
		return taken, err
	}
	if taken.Info, err = s.home.store.Info(r.Snapshot); err != nil {
		return taken, err
	}
	return taken, s.pause(ctx, r)
}

// tidyTimeout bounds the wait for the store after a suspend, in case a long gc holds it.
const tidyTimeout = time.Minute

// stop saves a locked sandbox, and ends its process.
func (s *Sandbox) stop(ctx context.Context, r *record, status client.Status, how client.After) (taken Snapshot, err error) {
	former := s.references(r)
	if taken, err = s.capture(ctx, r, status, snapshot.Meta{Sandbox: s.name, Sleep: true}, how); err != nil {
		return taken, err
	}
	// What is left must be done even for a caller that gives up once the process has gone, as the keeper does.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tidyTimeout)
	defer cancel()
	// The guest has not run since the snapshot, so a process that was killed just now has lost nothing.
	if status, err = s.afterExit(context.WithoutCancel(ctx)); err == nil && status.Crashed {
		err = s.dir.DropDisk()
	}
	s.dir.RemoveCgroup()
	if err == nil {
		s.supersede(ctx, r, former)
	}
	if err == nil && !r.activeAsleep() {
		s.dropFromIndex()
	}
	return taken, err
}

// errSuspended says that there is nothing to capture: the sandbox is its snapshot.
var errSuspended = errors.New("the sandbox is suspended")

// capture commits the changes of a locked sandbox, and makes the result its snapshot.
func (s *Sandbox) capture(ctx context.Context, r *record, status client.Status, meta snapshot.Meta, after client.After) (taken Snapshot, err error) {
	if status.Running {
		if taken, err = s.commit(ctx, r, meta, after); !errors.Is(err, client.ErrGone) {
			if err != nil {
				err = fmt.Errorf("snapshot of %s: %w", s.name, err)
			}
			return taken, err
		}
		if status, err = s.afterExit(ctx); err != nil {
			return taken, err
		}
	}
	if status.Crashed {
		return taken, s.crashed(status)
	}
	return taken, errSuspended
}

func (s *Sandbox) commit(ctx context.Context, r *record, meta snapshot.Meta, after client.After) (taken Snapshot, err error) {
	meta.Owner = r.owner()
	l := labels{identity: r.identity}
	if meta.Base { // each sandbox made from a template begins a lineage, with access of its own
		l.identity = identity{Template: r.Template, ancestry: ancestry{ImageID: r.ImageID}}
	}
	if l.Grant, err = s.home.grant(l.access); err != nil {
		return taken, err
	}
	header := proto.Header{}
	if header.Labels, err = json.Marshal(l); err != nil {
		return taken, err
	}
	w, err := s.home.store.Begin(ctx, r.Snapshot)
	if err != nil {
		return taken, err
	}
	defer func() { err = errors.Join(err, w.Close()) }()
	err = s.dir.Capture(ctx, w, r.Memory, after, func(saved *proto.Saved) (err error) {
		header.Spec, taken.Pause, taken.Pages = saved.Spec, time.Duration(saved.PauseNanos), saved.Pages
		if meta.State, err = proto.JoinState(header, saved.Machine); err != nil {
			return err
		}
		if taken.Info, err = w.Commit(meta); err != nil {
			return err
		}
		s.handOnWorkingSet(taken.ID, r.Memory, saved.Use, meta.Sleep)
		// The process forgets its changes only after this. If we die in between it sends
		// them again next time, which is as right over the new parent as over the old.
		r.Sleep = idleSleep{}
		if after == client.Sleep {
			r.Sleep = idleSleep{taken.ID, r.Epoch, r.Snapshot, proto.Slept{Since: saved.At.UTC()}, saved.WakeAt.UTC()}
		}
		r.Snapshot = taken.ID
		return s.write(r)
	})
	return taken, err
}

// recommit commits a suspended sandbox's snapshot again, under a new id and with the settings and the disk's size in r. That stores no page.
func (s *Sandbox) recommit(ctx context.Context, r *record, meta snapshot.Meta) (info snapshot.Info, err error) {
	store := s.home.store
	image, err := store.Load(r.Snapshot)
	if err != nil {
		return info, err
	}
	defer image.Close()
	w, err := store.Begin(ctx, r.Snapshot)
	if err != nil {
		return info, err
	}
	defer func() { err = errors.Join(err, w.Close()) }()
	if r.Disk > 0 {
		if err := w.Grow(proto.SpaceDisk, r.Disk); err != nil {
			return info, err
		}
	}
	meta.Owner = r.owner()
	if meta.State, err = s.home.relabel(image, r); err != nil {
		return info, err
	}
	if info, err = w.Commit(meta); err != nil {
		return info, err
	}
	if pages := store.WorkingSet(r.Snapshot); len(pages) > 0 {
		_ = store.SaveWorkingSet(info.ID, pages) // only advice for its wake
	}
	if r.Sleep.Snapshot == r.Snapshot {
		r.Sleep.Snapshot = info.ID
	}
	r.Snapshot = info.ID
	if err = s.write(r); err == nil {
		s.supersede(ctx, r, []snapshot.ID{image.ID})
	}
	return info, err
}
