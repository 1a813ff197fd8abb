package snapshot

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// A disk performs every change on which durability depends, so that tests can
// fail any one of them, or drop what was not synced. Reads go straight to os.
type disk interface {
	// Create makes a file that does not exist yet.
	Create(path string) (file, error)
	// Open opens a file for changing.
	Open(path string) (file, error)
	Mkdir(path string) error
	Rename(from, to string) error
	Link(from, to string) error
	Remove(path string) error
	SyncDir(path string) error
}

type file interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	Truncate(size int64) error
	Sync() error
	Fd() uintptr
}

type osDisk struct{}

func (osDisk) Create(path string) (file, error) {
	return os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
}

func (osDisk) Open(path string) (file, error) { return os.OpenFile(path, os.O_RDWR|unix.O_NOFOLLOW, 0) }

func (osDisk) Mkdir(path string) error      { return os.Mkdir(path, 0o700) }
func (osDisk) Rename(from, to string) error { return os.Rename(from, to) }
func (osDisk) Link(from, to string) error   { return os.Link(from, to) }
func (osDisk) Remove(path string) error     { return os.Remove(path) }

func (osDisk) SyncDir(path string) error {
	d, err := openRead(path)
	if err != nil {
		return err
	}
	defer d.Close()
	return d.Sync()
}

// dropFromPageCache drops the whole batches up to the end of a write, once the disk has them.
// The kernel reports a lost write only once, so its error must count as that of a Sync.
func dropFromPageCache(f file, off, n int64) error {
	first, end := off/writeBatch*writeBatch, (off+n)/writeBatch*writeBatch
	if first == end {
		return nil
	}
	if err := unix.SyncFileRange(int(f.Fd()), first, end-first, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT); err != nil {
		return os.NewSyscallError("sync_file_range", err)
	}
	_ = unix.Fadvise(int(f.Fd()), first, end-first, unix.FADV_DONTNEED) // only advice
	return nil
}

// openRead is os.Open without the four system calls that offer the file to
// the poller. A restore opens dozens of files.
func openRead(path string) (*os.File, error) {
	for {
		fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err == nil {
			return os.NewFile(uintptr(fd), path), nil
		}
		if err != unix.EINTR {
			return nil, &fs.PathError{Op: "open", Path: path, Err: err}
		}
	}
}

// readFile reads a file of at most limit bytes. It cuts a longer one short,
// which its checksum then shows.
func readFile(path string, limit int64) ([]byte, error) {
	f, err := openRead(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	b := make([]byte, min(info.Size(), limit))
	_, err = io.ReadFull(f, b)
	return b, err
}

// names lists a folder of the store, which may not exist yet.
func (s *Store) names(dir string) ([]string, error) {
	d, err := openRead(s.path(dir))
	if err != nil {
		return nil, ignoreMissing(err)
	}
	defer d.Close()
	return d.Readdirnames(-1)
}

// files lists the regular files in a folder of the store. The store writes no other kind.
func (s *Store) files(dir string) ([]string, error) {
	entries, err := os.ReadDir(s.path(dir))
	var names []string
	for _, entry := range entries {
		if entry.Type().IsRegular() {
			names = append(names, entry.Name())
		}
	}
	return names, ignoreMissing(err)
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// A draft is a file that nobody else can see yet.
type draft struct {
	file
	disk disk
	path string // empty once published
}

// newDraft creates a draft. The caller holds the store, or gc might sweep it.
func (s *Store) newDraft() (*draft, error) {
	path := s.path(tmpDir, rand.Text())
	f, err := s.disk.Create(path)
	if err != nil {
		return nil, err
	}
	return &draft{file: f, disk: s.disk, path: path}, nil
}

// isDraftName reports whether name is one that rand.Text could have made.
func isDraftName(name string) bool {
	return len(name) == len(rand.Text()) && strings.Trim(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567") == ""
}

// newLockedDraft creates a draft that gc leaves alone until unlock is called,
// for a caller that does not hold the store.
func (s *Store) newLockedDraft(ctx context.Context) (d *draft, unlock func(), err error) {
	release, err := s.Hold(ctx)
	if err != nil {
		return nil, nil, err
	}
	defer release()
	if d, err = s.newDraft(); err != nil {
		return nil, nil, err
	}
	if unlock, err = lockPath(ctx, d.path, unix.LOCK_SH); err != nil {
		d.close()
		return nil, nil, err
	}
	return d, unlock, nil
}

// rename shows the draft at path, with no promise about a power cut.
func (d *draft) rename(path string) error {
	err := d.disk.Rename(d.path, path)
	if err == nil {
		d.path = ""
	}
	return err
}

// publish durably puts the draft at path, whole or not at all.
func (d *draft) publish(path string) error {
	if err := d.Sync(); err != nil {
		return err
	}
	if err := d.rename(path); err != nil {
		return err
	}
	return d.disk.SyncDir(filepath.Dir(path))
}

// close removes the draft unless it was published. Sync has reported any error
// that matters, and gc sweeps a draft that is left behind.
func (d *draft) close() {
	d.Close()
	if d.path != "" {
		d.disk.Remove(d.path)
	}
}

// writeFile puts b at path with place: (*draft).publish or (*draft).rename.
func (s *Store) writeFile(path string, b []byte, place func(*draft, string) error) error {
	d, err := s.newDraft()
	if err != nil {
		return err
	}
	defer d.close()
	if _, err := d.WriteAt(b, 0); err != nil {
		return err
	}
	return place(d, path)
}
