package snapshot

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// pipeBacked is a file whose own Sync succeeds, while a system call on its descriptor fails.
type pipeBacked struct {
	file
	pipe *os.File
}

func (f pipeBacked) Fd() uintptr { return f.pipe.Fd() }

func TestAFailedSyncInTheBackgroundFailsTheLast(t *testing.T) {
	plain, err := osDisk{}.Create(filepath.Join(t.TempDir(), "file"))
	check(t, err)
	r, w, err := os.Pipe()
	check(t, err)
	defer r.Close()
	defer w.Close()
	f := &syncingFile{file: pipeBacked{plain, w}}
	defer f.Close()
	_, err = f.WriteAt(make([]byte, writeBatch), 0)
	check(t, err)
	f.syncing.Wait()
	if err := f.Sync(); !errors.Is(err, unix.EINVAL) {
		t.Errorf("Sync returned %v", err)
	}
}
