package snapshot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/snapshot/frames"
)

// A VerifyReport says what Verify read, and what it found wrong.
type VerifyReport struct {
	Snapshots int `json:"snapshots"`
	// Remote counts those of Snapshots that are partly on a remote. That
	// part is read from there, and is a problem if it cannot be.
	Remote     int       `json:"remote"`
	Packs      int       `json:"packs"`
	Bytes      int64     `json:"bytes"`
	CacheFiles int       `json:"cache_files"`
	Problems   []Problem `json:"problems"`
}

// A Problem is one finding of Verify.
type Problem struct {
	Snapshot ID     `json:"snapshot,omitempty"` // empty if it harms none
	Message  string `json:"message"`            // names the snapshot and the cause
}

// Verify checks every manifest, map, frame, tag and cache file. The error is
// not nil if there is a problem, and then joins them all. A cache file that is
// found wrong is dropped.
func (s *Store) Verify(ctx context.Context) (VerifyReport, error) {
	v := &verifier{Store: s, packs: make(map[frames.ID]*packHealth), caches: make(map[string]bool)}
	v.report.Problems = []Problem{}
	release, err := s.Hold(ctx)
	if err != nil {
		return v.report, err
	}
	defer release()
	catalog, err := s.catalog()
	if err != nil {
		return v.report, err
	}
	defer v.audit.close()
	for _, id := range v.inOrderOfDescent(ctx, catalog) {
		err := v.checkSnapshot(ctx, id)
		if ctx.Err() != nil {
			return v.report, ctx.Err()
		}
		if s.exists(id) { // else it was a sleep, and has been dropped meanwhile
			v.report.Snapshots++
			v.note(id, err)
		}
	}
	// Packs that no manifest names are left out: a commit may be writing one.
	for _, p := range v.packs {
		if !p.reported {
			v.note("", p.firstDamage())
		}
	}
	if err := v.checkViews(ctx); err != nil {
		return v.report, err
	}
	tags, err := s.names(tagDir)
	for _, tag := range tags {
		if _, err := s.readTag(tag); !errors.Is(err, ErrNotFound) {
			v.note("", err)
		}
	}
	return v.report, errors.Join(append(v.errs, err)...)
}

type verifier struct {
	*Store
	packs  map[frames.ID]*packHealth
	caches map[string]bool // checked already
	audit  mapAudit
	report VerifyReport
	errs   []error
}

func (v *verifier) inOrderOfDescent(ctx context.Context, catalog map[ID]bool) (ids []ID) {
	var infos []Info
	for id := range catalog {
		info := Info{ID: id}
		if ctx.Err() == nil {
			info, _ = v.Describe(id) // checkSnapshot reports it
			info.ID = id
		}
		infos = append(infos, info)
	}
	for _, info := range slices.SortedFunc(slices.Values(infos), byDescent) {
		ids = append(ids, info.ID)
	}
	return ids
}

func (v *verifier) note(id ID, err error) {
	if err != nil {
		v.errs = append(v.errs, err)
		v.report.Problems = append(v.report.Problems, Problem{id, err.Error()})
	}
}

type packHealth struct {
	err      error // if the pack cannot be read as a whole
	present  frames.FrameSet
	dropped  frames.Dropped
	damaged  map[uint32]error
	reported bool // its damage has been reported under a snapshot
}

func (h *packHealth) firstDamage() error {
	if h.err != nil || len(h.damaged) == 0 {
		return h.err
	}
	return h.damaged[slices.Min(slices.Collect(maps.Keys(h.damaged)))]
}

// health checks every frame of a pack, and remembers the result.
func (v *verifier) health(ctx context.Context, id frames.ID) *packHealth {
	if h := v.packs[id]; h != nil {
		return h
	}
	h := &packHealth{damaged: make(map[uint32]error)}
	v.packs[id] = h
	p, err := v.openLocal(id)
	h.err = err
	if err != nil {
		return h
	}
	defer p.close()
	v.report.Packs++
	v.report.Bytes += p.index.End()
	h.present, h.dropped = p.index.Present(), p.dropped
	buf := new(frames.Buffer)
	h.err = p.scan(ctx, func(ordinal uint32, f frames.Frame, damage error) error {
		if damage == nil && !f.IsNode() {
			_, damage = f.Decode(buf)
		}
		if damage != nil {
			h.damaged[ordinal] = damage
		}
		return nil
	})
	return h
}

func (v *verifier) checkSnapshot(ctx context.Context, id ID) error {
	r, err := v.record(id)
	if err != nil {
		return err
	}
	o, err := v.origin(r)
	if err != nil {
		return named(id, err)
	}
	for _, pack := range r.Packs {
		if o.has(pack) {
			continue
		}
		if h := v.health(ctx, pack); h.err != nil {
			h.reported = true
			return named(id, h.err)
		}
	}
	if len(o.Packs) > 0 {
		v.report.Remote++
	}

	img, err := v.Load(id)
	if err != nil {
		return err
	}
	defer img.Close()
	if img.Remote() || !v.isSound(ctx, id) {
		if err := v.findDamage(ctx, img); err != nil {
			return err
		}
	}
	for _, entry := range []func(*Image) (cacheEntry, bool){baseEntry, ownEntry, carriedEntry} {
		if e, ok := entry(img); ok && !v.caches[e.name] {
			v.caches[e.name] = true
			v.note(id, named(id, v.checkCached(ctx, e)))
		}
	}
	return nil
}

// isSound is the quick check of a local snapshot, which looks only at what the last sound one lacked.
func (v *verifier) isSound(ctx context.Context, id ID) bool {
	img, err := v.Load(id)
	return err == nil && v.audit.passes(ctx, img, func(u use) bool {
		h, slots := v.health(ctx, u.pack), frames.Slots(1)<<u.ref.Slot
		if u.node {
			slots = frames.AllSlots
		}
		return h.present.Has(u.ref.Frame) && h.damaged[u.ref.Frame] == nil && h.dropped[u.ref.Frame]&slots == 0
	})
}

// findDamage checks all that a snapshot needs, and names the first fault.
func (v *verifier) findDamage(ctx context.Context, img *Image) error {
	id := img.ID
	needs, err := img.reader.Needs(ctx)
	if err != nil {
		return err
	}
	for i, pack := range img.reader.Packs() {
		if img.origin.has(pack.ID) {
			if err := checkRemotePack(ctx, pack, needs[i]); err != nil {
				return named(id, err)
			}
			continue
		}
		h := v.health(ctx, pack.ID)
		lacks := func(ordinal uint32) bool {
			return !h.present.Has(ordinal) || h.dropped[ordinal]&needs[i].Slots(ordinal) != 0
		}
		if slices.ContainsFunc(slices.Collect(needs[i].Frames.All()), lacks) {
			// A download may have added to the pack since it was read.
			delete(v.packs, pack.ID)
			h = v.health(ctx, pack.ID)
		}
		for ordinal := range needs[i].Frames.All() {
			if err := h.damaged[ordinal]; err != nil {
				h.reported = true
				return named(id, err)
			}
			if !h.present.Has(ordinal) {
				return named(id, pack.Missing(ordinal))
			}
			if h.dropped[ordinal]&needs[i].Slots(ordinal) != 0 {
				return named(id, pack.MissingPage(ordinal))
			}
		}
	}
	return nil
}

// checkRemotePack reads the frames in need from the remote.
func checkRemotePack(ctx context.Context, pack *frames.Pack, need frames.Need) error {
	subset, err := pack.Subset(ctx, need)
	if err != nil {
		return err
	}
	return subset.Copy(ctx, slices.Collect(need.Frames.All()), func(uint32, frames.Frame) error { return nil })
}

func (v *verifier) checkCached(ctx context.Context, e cacheEntry) error {
	f := v.openCached(e.name)
	if f == nil {
		return nil
	}
	defer f.Close()
	v.report.CacheFiles++
	var checked int64
	var got []byte
	err := e.runs(ctx, func(want []byte, off int64) error {
		if err := checkZeros(f, checked, off); err != nil {
			return err
		}
		checked = off + int64(len(want))
		got = slices.Grow(got[:0], len(want))[:len(want)]
		return checkBytes(f, got, want, off)
	})
	if err == nil {
		err = checkZeros(f, checked, frames.Pages(e.space.Size())*PageSize)
	}
	if err == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	return errors.Join(fmt.Errorf("dropped the cache file %s: %w", e.name, err), v.dropCached(e.name))
}

// checkViews drops the views that have a damaged frame.
func (v *verifier) checkViews(ctx context.Context) error {
	files, err := v.cachedFiles()
	for _, c := range files {
		if c.kind != viewSuffix {
			continue
		}
		f := v.openCached(c.name)
		if f == nil {
			continue
		}
		v.report.CacheFiles++
		id, _ := frames.ParseID(strings.TrimSuffix(c.name[len(c.of)+1:], viewSuffix))
		p, damage := newLocalPack(id, f)
		if damage == nil {
			damage = p.scan(ctx, func(_ uint32, _ frames.Frame, damage error) error { return damage })
			p.close()
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if damage != nil {
			v.note("", errors.Join(fmt.Errorf("dropped the cache file %s: %w", c.name, damage), v.dropCached(c.name)))
		}
	}
	return err
}

func checkBytes(f *os.File, buf, want []byte, off int64) error {
	if _, err := f.ReadAt(buf, off); err != nil {
		return err
	}
	if !bytes.Equal(buf, want) {
		return frames.Damaged("the %d bytes at %d differ from the snapshot", len(want), off)
	}
	return nil
}

// checkZeros reads only what is not a hole.
func checkZeros(f *os.File, off, end int64) error {
	var buf [PageSize]byte
	for ; off < end; off += PageSize {
		data, err := f.Seek(off, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || err == nil && data >= end {
			return nil
		}
		if err != nil {
			return err
		}
		off = data - data%PageSize
		if err := checkBytes(f, buf[:], zeroPage[:], off); err != nil {
			return err
		}
	}
	return nil
}
