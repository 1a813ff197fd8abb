package snapshot

import (
	"bytes"
	"errors"
	"io"
	"os"
	"syscall"
	"testing"
)

// withSpareFiles runs fn in a process that can open only spare more files.
func withSpareFiles(t *testing.T, spare int, fn func() error) error {
	var limit syscall.Rlimit
	check(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: limit.Max}))
	defer syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
	var taken []*os.File
	for f, err := openRead("."); err == nil; f, err = openRead(".") {
		defer f.Close()
		taken = append(taken, f)
	}
	for _, f := range taken[:spare] {
		f.Close()
	}
	return fn()
}

func TestLackOfDescriptorsIsNamedAndLosesNothing(t *testing.T) {
	ctx := t.Context()
	s := newStore(t)
	base, m := begin(t, s, "", nil).reset("ram", mib).write("ram", 0, 2, 4).commit(t, Meta{Base: true, Unlisted: true})
	dead, m := begin(t, s, base.ID, m).write("ram", 16, random(1, 32)...).commit(t, Meta{Unlisted: true})
	head, m := begin(t, s, dead.ID, m).zero("ram", 16, 16).commit(t, Meta{Unlisted: true, Tag: "head"})
	other := newStore(t)
	rival, _ := begin(t, other, "", nil).reset("ram", mib).write("ram", 0, 6).commit(t, Meta{Tag: "head"})
	archive := export(t, other, rival.ID)

	for _, step := range []struct {
		name string
		run  func() error
	}{
		{"gc", func() error {
			report, err := s.GC(ctx, GCOptions{})
			if err == nil && report.PacksRewritten == 0 {
				return errors.New("it left dead frames, and gave no reason")
			}
			return err
		}},
		{"import", func() error { _, err := s.Import(ctx, bytes.NewReader(archive)); return err }},
		{"export", func() error { return s.Export(ctx, head.ID, io.Discard) }},
		{"usage", func() error { _, err := s.Usage(ctx); return err }},
		{"verify", func() error { _, err := s.Verify(ctx); return err }},
		{"commit", func() error {
			c, err := tryBegin(t, s, head.ID, m)
			if err == nil {
				_, err = c.write("ram", 0, 8).tryCommit(Meta{})
			}
			return err
		}},
		{"unpack", func() error {
			img, err := s.Load(head.ID)
			if err != nil {
				return err
			}
			defer img.Close()
			f, err := s.OwnFile(ctx, img)
			if err != nil {
				return err
			}
			return f.Close()
		}},
	} {
		for spare, err := 0, error(syscall.EMFILE); err != nil; spare++ {
			if err = withSpareFiles(t, spare, step.run); err != nil && (!errors.Is(err, syscall.EMFILE) || errors.Is(err, ErrDamaged)) {
				t.Fatalf("%s with %d descriptors: %v", step.name, spare, err)
			}
		}
		id, err := s.Resolve("head")
		check(t, err)
		check(t, compare(s, id, m))
		verify(t, s)
	}
}
