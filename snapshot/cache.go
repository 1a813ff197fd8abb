package snapshot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/snapshot/frames"
)

// A cache file ID.base, ID.own, ID.carried or ID-PACK.view has beside it a stamp, which
// holds the file's identity when it was made, and whose mtime is when it was last used.
// Whoever makes a file for a snapshot holds its lock, ID.own.lock.
const (
	baseSuffix  = ".base"
	ownSuffix   = ".own"
	stampSuffix = ".stamp"
	lockSuffix  = ".lock"

	maxStampSize = 128
	// useResolution spares most restores the write that records a use.
	useResolution = time.Minute
)

// A cacheEntry says what a cache file holds.
type cacheEntry struct {
	name    string
	space   *frames.Space
	extents []Extent
}

func baseEntry(img *Image) (cacheEntry, bool) {
	space, ok := img.reader.Space(frames.BaseRAM)
	return cacheEntry{string(img.Layout.Base) + baseSuffix, space, img.Layout.BaseExtents}, ok
}

func ownEntry(img *Image) (cacheEntry, bool) {
	space, ok := img.reader.Space(frames.RAM)
	return cacheEntry{string(img.ID) + ownSuffix, space, img.Layout.OwnExtents}, ok
}

// BaseFile returns a read-only sparse file that holds the RAM of img's base,
// for clones to map privately. It is unpacked on first use, and again if it has
// changed since. The store never alters a file that it has returned.
func (s *Store) BaseFile(ctx context.Context, img *Image) (*os.File, error) {
	e, ok := baseEntry(img)
	if !ok {
		return nil, named(img.ID, errors.New("it has no base"))
	}
	return s.cacheFile(ctx, img.ID, e)
}

// OwnFile is like BaseFile for img's own RAM, within Layout.OwnExtents. Once img has been lent
// to its owner, the file may be one that CarryRAM changes after it has been closed and unmapped.
func (s *Store) OwnFile(ctx context.Context, img *Image) (*os.File, error) {
	e, ok := ownEntry(img)
	if !ok {
		return nil, named(img.ID, errors.New("it has no RAM"))
	}
	if !img.withOwner {
		return s.cacheFile(ctx, img.ID, e)
	}
	// A program may have been killed between a commit and CarryRAM. If this fails too, the RAM is unpacked.
	if parent := publicID(img.reader.Manifest().Parent); !s.hasCached(img.ID, carriedSuffix) && s.hasCached(parent, carriedSuffix) {
		_ = s.carry(ctx, parent, img, nil)
	}
	if s.hasCached(img.ID, carriedSuffix) || !s.hasCached(img.ID, ownSuffix) {
		e, _ = carriedEntry(img)
	}
	return s.cacheFile(ctx, img.ID, e)
}

// HasOwnFile reports whether OwnFile would return without unpacking.
func (s *Store) HasOwnFile(img *Image) bool {
	return img.withOwner && s.hasCached(img.ID, carriedSuffix) || s.hasCached(img.ID, ownSuffix)
}

func (s *Store) hasCached(id ID, kind string) bool {
	if !id.valid() {
		return false
	}
	f := s.openCached(string(id) + kind)
	if f != nil {
		f.Close()
	}
	return f != nil
}

type descriptor interface{ Fd() uintptr }

func stampOf(f descriptor) ([]byte, error) {
	var st unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &st); err != nil {
		return nil, err
	}
	return fmt.Appendf(nil, "%d %d %d %d\n", frames.Version, st.Ino, st.Size, st.Ctim.Nano()), nil
}

// isStamped reports whether the stamp of name vouches for f.
func (s *Store) isStamped(name string, f descriptor) bool {
	want, err := readFile(s.path(cacheDir, name+stampSuffix), maxStampSize)
	got, stampErr := stampOf(f)
	return err == nil && stampErr == nil && bytes.Equal(got, want)
}

// openToUse opens the content of the cache file name, which is at path.
func openToUse(name, path string) (*os.File, error) {
	f, err := openRead(path)
	if err != nil || filepath.Ext(name) != carriedSuffix {
		return f, err
	}
	// The lock lasts as long as any descriptor or mapping that comes from f.
	if err := unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB); err != nil {
		f.Close()
		return nil, &os.PathError{Op: "flock", Path: path, Err: err}
	}
	return f, nil
}

// openCached returns nil unless the file is there and is as it was made.
func (s *Store) openCached(name string) *os.File {
	f, err := openToUse(name, s.path(cacheDir, name))
	if err != nil {
		return nil
	}
	if !s.isStamped(name, f) {
		f.Close()
		return nil
	}
	return f
}

// noteUse records the use of a cache file. Only the order of eviction depends on it.
func (s *Store) noteUse(name string) {
	stamp := s.path(cacheDir, name+stampSuffix)
	if info, err := os.Stat(stamp); err == nil && time.Since(info.ModTime()) > useResolution {
		os.Chtimes(stamp, time.Time{}, time.Now())
	}
}

func (s *Store) cacheFile(ctx context.Context, id ID, e cacheEntry) (*os.File, error) {
	if f := s.openCached(e.name); f != nil {
		s.noteUse(e.name)
		return f, nil
	}
	f, err := s.buildCached(ctx, e)
	if err != nil {
		return nil, fmt.Errorf("unpacking the RAM of snapshot %s: %w", id, err)
	}
	return f, nil
}

// lockCached holds the store, and waits for others who make files for a snapshot.
func (s *Store) lockCached(ctx context.Context, of ID) (unlock func(), err error) {
	release, err := s.Hold(ctx)
	if err != nil {
		return nil, err
	}
	path := s.path(cacheDir, string(of)+ownSuffix+lockSuffix)
	var unlockFile func()
	if err = os.MkdirAll(s.path(cacheDir), 0o700); err == nil {
		err = os.WriteFile(path, nil, 0o600)
	}
	if err == nil {
		unlockFile, err = lockPath(ctx, path, unix.LOCK_EX)
	}
	if err != nil {
		release()
		return nil, err
	}
	return func() { unlockFile(); release() }, nil
}

func (s *Store) buildCached(ctx context.Context, e cacheEntry) (*os.File, error) {
	made, _ := parseCacheName(e.name)
	unlock, err := s.lockCached(ctx, made.of)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if f := s.openCached(e.name); f != nil {
		return f, nil
	}
	return s.writeCached(e.name, func(d *draft) error { return e.unpack(ctx, d) })
}

// writeCached makes a cache file with fill, and opens it for reading.
func (s *Store) writeCached(name string, fill func(*draft) error) (*os.File, error) {
	d, err := s.newDraft()
	if err != nil {
		return nil, err
	}
	d.file = &syncingFile{file: d.file}
	defer d.close()
	if err := fill(d); err != nil {
		return nil, err
	}
	// The content must be durable before a stamp vouches for it, and the stamp
	// taken after the rename, which changes the ctime.
	if err := d.Sync(); err != nil {
		return nil, err
	}
	f, err := openToUse(name, d.path)
	if err != nil {
		return nil, err
	}
	if err = d.rename(s.path(cacheDir, name)); err == nil {
		err = s.writeStamp(name, f)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	made, _ := parseCacheName(name)
	s.cacheGrew(allocated(s.path(cacheDir, name)), made.of)
	return f, nil
}

func (s *Store) writeStamp(name string, f descriptor) error {
	stamp, err := stampOf(f)
	if err != nil {
		return err
	}
	return s.writeFile(s.path(cacheDir, name+stampSuffix), stamp, (*draft).rename)
}

// A cacheName is the meaning of a name in the cache.
type cacheName struct {
	of    ID
	kind  string // baseSuffix, ownSuffix, carriedSuffix or viewSuffix
	extra string // stampSuffix, lockSuffix, or empty for the file itself
}

// parseCacheName fails for a name that the store never gives.
func parseCacheName(name string) (c cacheName, ok bool) {
	if ext := filepath.Ext(name); ext == stampSuffix || ext == lockSuffix {
		c.extra, name = ext, strings.TrimSuffix(name, ext)
	}
	c.kind = filepath.Ext(name)
	of, pack, hasPack := strings.Cut(strings.TrimSuffix(name, c.kind), "-")
	if c.of = ID(of); c.kind == viewSuffix {
		return c, c.of.valid() && ID(pack).valid()
	}
	return c, c.of.valid() && !hasPack && (c.kind == baseSuffix || c.kind == ownSuffix || c.kind == carriedSuffix)
}

// dropCached unlinks a cache file. Those who have it mapped keep its content.
func (s *Store) dropCached(name string) error {
	path := s.path(cacheDir, name)
	return errors.Join(ignoreMissing(s.disk.Remove(path+stampSuffix)), ignoreMissing(s.disk.Remove(path)))
}
