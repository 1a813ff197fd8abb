package snapshot

import (
	"context"
	"os"
	"slices"

	"github.com/torpor/torpor/internal/frames"
)

// A localPack is one of the store's packs, open for work on all its frames.
type localPack struct {
	*frames.Pack
	index frames.Index
	file  *os.File
}

func (s *Store) openLocal(id frames.ID) (*localPack, error) {
	f, err := s.openPack(id)
	if err != nil {
		return nil, err
	}
	p := &localPack{Pack: frames.NewPack(id, f), file: f}
	if p.index, err = p.Index(); err != nil {
		f.Close()
		return nil, err
	}
	return p, nil
}

func (p *localPack) close() { p.file.Close() }

func (p *localPack) ordinals() []uint32 { return slices.Collect(p.index.Present().All()) }

// intact returns the frames whose checksums match.
func (p *localPack) intact(ctx context.Context) (good frames.Set, err error) {
	err = p.Scan(ctx, p.index, p.ordinals(), func(ordinal uint32, _ frames.Frame, damage error) error {
		if damage == nil {
			good.Add(ordinal)
		}
		return nil
	})
	return good, err
}

// packIDs lists the store's packs.
func (s *Store) packIDs() ([]frames.ID, error) {
	names, err := s.names(packDir)
	slices.Sort(names)
	var ids []frames.ID
	for _, name := range names {
		if id, ok := frames.ParseID(name); ok {
			ids = append(ids, id)
		}
	}
	return ids, err
}
