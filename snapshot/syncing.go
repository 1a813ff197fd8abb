package snapshot

import (
	"cmp"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// A syncingFile has the disk store it while more is being written, which leaves Sync little to wait for.
// Starting the writes is not enough: a disk with a cache of its own does the work only when that is flushed.
type syncingFile struct {
	file
	syncing sync.WaitGroup

	mu       sync.Mutex // guards the rest
	unsynced int        // bytes
	busy     bool
	err      error // The kernel reports a lost write only once.
}

func (f *syncingFile) WriteAt(p []byte, off int64) (int, error) {
	n, err := f.file.WriteAt(p, off)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.unsynced += n; f.unsynced >= writeBatch && !f.busy {
		f.busy = true
		f.syncing.Go(f.catchUp)
	}
	return n, err
}

func (f *syncingFile) catchUp() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for f.unsynced >= writeBatch {
		f.unsynced = 0
		f.mu.Unlock()
		err := unix.Fdatasync(int(f.Fd()))
		f.mu.Lock()
		f.err = cmp.Or(f.err, os.NewSyscallError("fdatasync", err))
	}
	f.busy = false
}

// Sync must not be called during a write.
func (f *syncingFile) Sync() error {
	f.stop()
	err := f.file.Sync()
	f.syncing.Wait()
	return cmp.Or(f.err, err)
}

func (f *syncingFile) Close() error {
	f.stop()
	f.syncing.Wait()
	return f.file.Close()
}

// stop lets no further sync begin in the background.
func (f *syncingFile) stop() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.unsynced = 0
}
