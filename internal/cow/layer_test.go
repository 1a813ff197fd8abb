package cow

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/bitmap"
)

const blocks, origin = 200, "0123456789abcdef0123456789abcdef"

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func content(l *Layer) []byte {
	p := make([]byte, l.Size())
	must(l.ReadAt(p, 0))
	return p
}

func TestLayerMatchesAModelAndSurvivesACrash(t *testing.T) {
	source := rand.NewChaCha8([32]byte{1})
	random, base := rand.New(source), make([]byte, blocks*BlockSize)
	source.Read(base)
	file := must(os.Create(filepath.Join(t.TempDir(), "layer")))
	defer file.Close()
	open := func() *Layer { return must(Open(file, origin, bytes.NewReader(base), int64(len(base)))) }
	l, model, synced := open(), bytes.Clone(base), bytes.Clone(base)
	touched := bitmap.New(blocks) // since the last sync
	for step := range 300 {
		first := random.Int64N(blocks)
		n := min(1+random.Int64N(4), blocks-first)
		part := model[first*BlockSize:][:n*BlockSize]
		var err error
		switch op := random.IntN(20); {
		case op == 0:
			err = l.Sync()
			copy(synced, model)
			clear(touched)
		case op == 1: // the process dies
			l = open()
			model = content(l)
			changes := bitmap.NewChanges(blocks)
			err = l.Changes(changes)
			for b := range int64(blocks) {
				at := func(p []byte) []byte { return p[b*BlockSize:][:BlockSize] }
				if !touched.Has(b) && !bytes.Equal(at(model), at(synced)) {
					t.Fatalf("step %d: block %d was synced, and is lost", step, b)
				}
				if !changes.Written.Has(b) && !bytes.Equal(at(model), at(base)) {
					t.Fatalf("step %d: the next snapshot would miss block %d", step, b)
				}
			}
		case op < 8:
			clear(part)
			err = l.Discard(first*BlockSize, n*BlockSize)
			touched.Add(first, n)
		default:
			source.Read(part)
			_, err = l.WriteAt(part, first*BlockSize)
			touched.Add(first, n)
		}
		if err != nil || !bytes.Equal(content(l), model) {
			t.Fatalf("step %d: the disk differs from the model, or %v", step, err)
		}
	}
}

func TestDamageIsNamed(t *testing.T) {
	for want, damage := range map[string]func(*os.File){
		"not a disk layer": func(f *os.File) { f.WriteAt([]byte("x"), 0) },
		"version 2":        func(f *os.File) { f.WriteAt([]byte{2}, 8) },
		"damaged header":   func(f *os.File) { f.WriteAt([]byte("f"), 24) },
		"truncated":        func(f *os.File) { f.Truncate(3 * BlockSize) },
	} {
		file := must(os.Create(filepath.Join(t.TempDir(), "layer")))
		defer file.Close()
		l := must(Open(file, origin, nil, blocks*BlockSize))
		must(l.WriteAt(make([]byte, BlockSize), 9*BlockSize))
		must(0, l.Sync())
		damage(file)
		if _, err := Open(file, origin, nil, blocks*BlockSize); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
