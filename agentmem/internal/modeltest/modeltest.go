// Package modeltest gives tests the default embedding model.
package modeltest

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/agentmem/internal/embed"
)

// Folder returns the model's folder, downloading it into the user's cache once.
func Folder(t testing.TB) string {
	t.Helper()
	check := func(err error) {
		if err != nil {
			t.Fatal("get the embedding model:", err)
		}
	}
	cache, err := os.UserCacheDir()
	check(err)
	dir := filepath.Join(cache, "torpor", "test-model")
	check(os.MkdirAll(dir, 0o755))
	// Several packages' tests start at once.
	lock, err := os.Create(filepath.Join(dir, "lock"))
	check(err)
	defer lock.Close()
	check(unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	if _, err := os.Stat(filepath.Join(dir, "model")); err != nil {
		_, err := embed.Install(t.Context(), dir, "")
		check(err)
	}
	return filepath.Join(dir, "model")
}
