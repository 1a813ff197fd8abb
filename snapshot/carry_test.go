package snapshot

import (
	"bytes"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
)

// countingDisk counts the bytes that are written to files in place.
type countingDisk struct {
	quickDisk
	written *int
}

type countingFile struct {
	file
	written *int
}

func (d countingDisk) Open(path string) (file, error) {
	f, err := d.quickDisk.Open(path)
	return countingFile{f, d.written}, err
}

func (f countingFile) WriteAt(p []byte, off int64) (int, error) {
	*f.written += len(p)
	return f.file.WriteAt(p, off)
}

// carryTurn ends a turn as a sandbox without userfaultfd does.
func (s *sleeper) carryTurn(first int64, seeds ...uint64) {
	former := s.save(first, seeds...)
	check(s.t, s.store.CarryRAM(s.t.Context(), Carry{To: s.head, From: []ID{former}, Create: true}))
	check(s.t, s.store.DropSleeps(s.t.Context(), s.head, former))
}

func lentFile(t tb, s *Store, id ID, owner string) *os.File {
	img, err := s.Load(id)
	check(t, err)
	defer img.Close()
	check(t, s.Lend(t.Context(), img, owner))
	f, err := s.OwnFile(t.Context(), img)
	check(t, err)
	return f
}

func readWhole(t tb, f *os.File) []byte {
	b, err := io.ReadAll(io.NewSectionReader(f, 0, math.MaxInt64))
	check(t, err)
	return b
}

func TestUnpackedRAMIsCarriedAtTheCostOfWhatChanged(t *testing.T) {
	s, written := newSleeper(t, newStore(t)), 0
	s.store.disk = countingDisk{written: &written}
	s.carryTurn(100, mixed(1, 2000)...)
	first, err := os.Stat(s.store.path(cacheDir, string(s.head)+carriedSuffix))
	check(t, err)
	s.carryTurn(500, 7, 0, 0, 9)
	s.carryTurn(3000, 11)
	if written != 3*PageSize {
		t.Errorf("a change of three pages wrote %d bytes", written)
	}
	f := lentFile(t, s.store, s.head, "sleeper")
	defer f.Close()
	if last, _ := f.Stat(); !os.SameFile(first, last) {
		t.Error("the wake got a new file")
	}
	checkCarried(t, s.store, s.head, "sleeper", s.want)
	verify(t, s.store)
}

func TestCarriedRAMFollowsExtentsThatCloseOverTheBase(t *testing.T) {
	store := newStore(t)
	base, m := begin(t, store, "", nil).reset("ram", 16*mib).write("ram", 0, mixed(1, 4096)...).commit(t, Meta{Base: true})
	s, rng := &sleeper{t, store, base.ID, m}, rand.New(rand.NewPCG(5, 5))
	for turn := range uint64(6) {
		c, former := begin(t, store, s.head, s.want), s.head
		for range 60 {
			c.write("ram", rng.Int64N(4096), turn*rng.Uint64N(3))
		}
		info, m := c.commit(t, Meta{Sleep: true, Owner: "sleeper"})
		if s.head, s.want = info.ID, m; turn != 3 { // there the program is killed, and the wake makes up for it
			check(t, store.CarryRAM(t.Context(), Carry{To: s.head, From: []ID{former}, Create: turn == 0}))
		}
		checkCarried(t, store, s.head, "sleeper", s.want)
		if store.hasCached(former, carriedSuffix) {
			t.Fatalf("turn %d unpacked anew", turn)
		}
	}
	verify(t, store)
}

func TestNoFileChangesUnderAnotherMachineOrWhileItIsOpen(t *testing.T) {
	for _, reader := range []string{"a fork", "sleeper"} {
		s := newSleeper(t, newStore(t))
		s.carryTurn(100, mixed(1, 20)...)
		f := lentFile(t, s.store, s.head, reader)
		defer f.Close()
		if reader == "a fork" { // nothing may rest on another machine's keeping its lock
			check(t, syscall.Flock(int(f.Fd()), syscall.LOCK_UN))
		}
		before := readWhole(t, f)
		s.carryTurn(100, secret)
		if !bytes.Equal(readWhole(t, f), before) {
			t.Errorf("the RAM of %s changed under it", reader)
		}
		checkCarried(t, s.store, s.head, "sleeper", s.want)
	}
}

func TestTheCacheStaysWithinItsLimitOverAThousandTurns(t *testing.T) {
	store, rng := newStore(t), rand.New(rand.NewPCG(6, 6))
	store.CacheLimit = mib
	var sleepers [5]*sleeper
	for i := range sleepers {
		sleepers[i] = newSleeper(t, store)
	}
	for turn := range 1000 {
		s := sleepers[rng.IntN(len(sleepers))]
		s.carryTurn(rng.Int64N(80), random(uint64(turn+1), 1+rng.IntN(3))...)
		files, err := store.cachedFiles()
		check(t, err)
		var total int64
		for _, f := range files {
			total += f.bytes
		}
		// The files are not synced here, so each may gain a block of metadata after it was measured.
		if names, _ := store.names(cacheDir); total > store.CacheLimit+int64(len(files))*PageSize || len(names) > 1+3*len(sleepers) {
			t.Fatalf("after turn %d the cache has %d bytes in %d files", turn, total, len(names))
		}
	}
	for _, s := range sleepers {
		checkCarried(t, store, s.head, "sleeper", s.want)
	}
}

// carryOnFaultDisk carries RAM from one sleep to the next, and calls before ahead of each operation of that.
func carryOnFaultDisk(t *testing.T, before func(d *faultDisk, snapshots map[ID]model) error) (*sleeper, error) {
	store, snapshots := newStore(t), map[ID]model{}
	var d *faultDisk
	d = newFaultDisk(store.dir, func(string) error {
		if len(snapshots) < 2 {
			return nil
		}
		return before(d, snapshots)
	})
	store.disk = d
	base, m := begin(t, store, "", nil).reset("ram", mib).write("ram", 0, 1).commit(t, Meta{Base: true})
	s := &sleeper{t, store, base.ID, m}
	s.carryTurn(10, mixed(1, 40)...)
	check(t, d.SyncDir(store.path(cacheDir)))
	stamp := store.path(cacheDir, string(s.head)+carriedSuffix+stampSuffix)
	d.visible[stamp].synced, _ = os.ReadFile(stamp)
	snapshots[s.head] = s.want
	former := s.save(45, 3, 0, 5, 0, 7, 9, 11)
	snapshots[s.head] = s.want
	err := store.CarryRAM(t.Context(), Carry{To: s.head, From: []ID{former}, Create: false})
	return s, errors.Join(err, before(d, snapshots))
}

func TestPowerCutWhileRAMIsCarried(t *testing.T) {
	after, rng := filepath.Join(t.TempDir(), "after"), rand.New(rand.NewPCG(7, 7))
	_, err := carryOnFaultDisk(t, func(d *faultDisk, snapshots map[ID]model) error {
		for trial := range 8 {
			d.cut(t, after, func(string) bool { return trial/2 == 1 || trial/2 > 1 && rng.IntN(2) == 0 })
			s := openStore(t, after)
			current, _ := filepath.Glob(filepath.Join(d.root, cacheDir, "*"+carriedSuffix))
			left, _ := filepath.Glob(s.path(cacheDir, "*"+carriedSuffix))
			for _, path := range left {
				if trial%2 == 1 { // the writes that were not synced reached the disk
					content, err := os.ReadFile(current[0])
					check(t, errors.Join(err, os.WriteFile(path, content, 0o600)))
				}
				// At worst the inode shows no change, so that any stamp which is left vouches for the file.
				if _, err := os.Stat(path + stampSuffix); err == nil {
					f, err := os.Open(path)
					check(t, err)
					check(t, errors.Join(s.writeStamp(filepath.Base(path), f), f.Close()))
				}
			}
			verify(t, s)
			for id, m := range snapshots {
				checkCarried(t, s, id, "sleeper", m)
			}
			check(t, os.RemoveAll(after))
		}
		return nil
	})
	check(t, err)
}

func TestAFailureWhileRAMIsCarriedLosesOnlyTheCache(t *testing.T) {
	for _, lasting := range []bool{false, true} {
		for failAt, ops := 0, 1; failAt < ops; failAt++ {
			ops = 0
			s, _ := carryOnFaultDisk(t, func(*faultDisk, map[ID]model) error {
				if ops++; ops-1 == failAt || lasting && ops > failAt {
					return syscall.EIO
				}
				return nil
			})
			t := annotated{t, "failure of operation " + strconv.Itoa(failAt)}
			store := openStore(t, s.store.dir)
			verify(t, store)
			checkCarried(t, store, s.head, "sleeper", s.want)
		}
	}
}
