package snapshot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/snapshot/frames"
)

// The cache file ID.carried holds what ID.own would, but is given only to the snapshot's owner. So it can be
// carried to that owner's next snapshot: changed in place by what differs, and renamed. No other machine can
// ever see the change. Whoever has the file open holds a shared flock on it, and it is changed under an exclusive one.
const carriedSuffix = ".carried"

const (
	// exitPatience is how long a process that is ending may take to let go of the file.
	exitPatience = 2 * time.Second
	// cheapUnpack is a number of pages that any sleep can afford to unpack.
	cheapUnpack = 32768
)

func carriedEntry(img *Image) (cacheEntry, bool) {
	e, ok := ownEntry(img)
	e.name = string(img.ID) + carriedSuffix
	return e, ok
}

// A Carry names the snapshots of a machine that has stopped.
type Carry struct {
	// To is its snapshot, and From are those that it referred to before, which must not have been dropped yet.
	To   ID
	From []ID
	// Create has To unpacked if none of From has a carried file, and if that costs about what its commit did.
	Create bool
	// Meanwhile, if set, may be called, from another goroutine, once From is no longer needed, while the disk is at work.
	// The store is then held, and To's cache files are locked.
	Meanwhile func()
}

// CarryRAM makes a machine's unpacked RAM into that of its new snapshot, at the cost of what
// differs, so that OwnFile will have nothing to do. A failure loses only the cache file.
func (s *Store) CarryRAM(ctx context.Context, c Carry) error {
	former := slices.DeleteFunc(slices.Clone(c.From), func(id ID) bool { return id == c.To || !s.hasCached(id, carriedSuffix) })
	if len(former) == 0 && !c.Create {
		return nil
	}
	img, err := s.Load(c.To)
	if err != nil {
		return err
	}
	defer img.Close()
	e, ok := carriedEntry(img)
	if !ok || len(e.extents) == 0 {
		return nil
	}
	for _, id := range former {
		if err = s.carry(ctx, id, img, c.Meanwhile); !errors.Is(err, errCannotCarry) {
			return named(c.To, err)
		}
	}
	if !c.Create || img.Remote() || !isCheapToUnpack(img.reader.Manifest(), e) {
		return nil
	}
	f, err := s.cacheFile(ctx, c.To, e)
	if err != nil {
		return err
	}
	return f.Close()
}

func isCheapToUnpack(m *frames.Manifest, e cacheEntry) bool {
	budget := int64(cheapUnpack)
	if own := slices.Index(m.Packs, m.ID); own >= 0 {
		budget += 2 * m.Refs(own)
	}
	return e.walk(e.extents)(func(int64) error {
		budget--
		if budget < 0 {
			return errors.New("too many pages")
		}
		return nil
	}) == nil
}

// errCannotCarry says that a file does not suit, and has been left as it was.
var errCannotCarry = errors.New("the unpacked RAM cannot be carried")

// carry turns from's carried file into that of to.
func (s *Store) carry(ctx context.Context, from ID, to *Image, meanwhile func()) error {
	unlock, err := s.lockCached(ctx, to.ID)
	if err != nil {
		return err
	}
	defer unlock()
	if !s.hasCached(from, carriedSuffix) {
		return errCannotCarry
	}
	old, err := s.Load(from)
	if err != nil {
		return errors.Join(errCannotCarry, err)
	}
	closeOld := sync.OnceValue(old.Close)
	defer closeOld()
	was, hasRAM := carriedEntry(old)
	next, _ := carriedEntry(to)
	if !hasRAM || !isOwner(old.reader.Manifest(), to.reader.Manifest().Owner) ||
		was.space.Size() != next.space.Size() || len(without(was.extents, next.extents)) > 0 {
		return errCannotCarry
	}
	patient, cancel := context.WithTimeout(ctx, exitPatience)
	defer cancel()
	release, err := lockPath(patient, s.path(cacheDir, was.name), unix.LOCK_EX)
	if err != nil {
		return errors.Join(errCannotCarry, err)
	}
	defer release()
	f, err := s.disk.Open(s.path(cacheDir, was.name))
	if err != nil {
		return errors.Join(errCannotCarry, err)
	}
	f = &syncingFile{file: f}
	defer f.Close()
	if !s.isStamped(was.name, f) {
		return errCannotCarry
	}
	updated := func() {
		closeOld() // or the packs that are deleted meanwhile would be freed only later
		if meanwhile != nil {
			meanwhile()
		}
	}
	if err := s.rewrite(ctx, f, was, next, updated); err != nil {
		return errors.Join(fmt.Errorf("carrying its unpacked RAM: %w", err), s.dropCached(was.name), s.dropCached(next.name))
	}
	return nil
}

// rewrite makes f, which holds was, into next. A power cut must never leave a stamp
// beside other content, so the old one goes for good first and the new one comes last. updated runs beside the sync.
func (s *Store) rewrite(ctx context.Context, f file, was, next cacheEntry, updated func()) error {
	from, to := s.path(cacheDir, was.name), s.path(cacheDir, next.name)
	before := allocated(from)
	if err := errors.Join(s.disk.Remove(from+stampSuffix), ignoreMissing(s.disk.Remove(to+stampSuffix))); err != nil {
		return err
	}
	if err := s.disk.SyncDir(s.path(cacheDir)); err != nil {
		return err
	}
	if err := next.update(ctx, f, was); err != nil {
		return err
	}
	if err := s.disk.Rename(from, to); err != nil {
		return err
	}
	var beside sync.WaitGroup
	defer beside.Wait()
	beside.Go(updated)
	if err := f.Sync(); err != nil {
		return err
	}
	if err := s.writeStamp(next.name, f); err != nil {
		return err
	}
	made, _ := parseCacheName(next.name)
	s.cacheGrew(allocated(to)-before, made.of)
	return nil
}

// update writes to f the pages in which e differs from was, whose extents lie within e's.
func (e cacheEntry) update(ctx context.Context, f file, was cacheEntry) error {
	var zeroed []Extent
	changed := func(visit func(page int64) error) error {
		return e.space.Diff(was.space, func(d frames.Difference) error {
			switch off, n := d.Page*PageSize, len(zeroed); {
			case d.Node || !frames.Within(was.extents, d.Page):
			case !d.New.IsZero():
				return visit(d.Page)
			case n > 0 && zeroed[n-1].End() == off:
				zeroed[n-1].Len += PageSize
			default:
				zeroed = append(zeroed, Extent{Off: off, Len: PageSize})
			}
			return nil
		})
	}
	// The new extents may also have closed over pages that did not change.
	for _, pages := range []pageWalk{changed, e.walk(without(e.extents, was.extents))} {
		if err := e.write(ctx, f, pages); err != nil {
			return err
		}
	}
	for _, x := range zeroed {
		if err := zeroRange(f, x); err != nil {
			return err
		}
	}
	return nil
}

func zeroRange(f file, x Extent) error {
	if unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, x.Off, x.Len) == nil {
		return nil
	}
	for off := x.Off; off < x.End(); off += PageSize { // not every filesystem has holes
		if _, err := f.WriteAt(zeroPage[:], off); err != nil {
			return err
		}
	}
	return nil
}
