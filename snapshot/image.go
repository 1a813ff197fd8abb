package snapshot

import (
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/torpor/torpor/internal/frames"
)

// An Extent is a page-aligned range of bytes, with fields Off and Len.
type Extent = frames.Extent

// A Layout says how to put a snapshot's RAM together from shared files: start
// from zeros, map BaseFile over BaseExtents, then OwnFile over OwnExtents.
type Layout struct {
	// Base is the nearest ancestor, or the snapshot itself, that was committed
	// as a base. It is empty if there is none.
	Base ID
	// BaseExtents are at most 32 ranges that cover the base's non-zero pages.
	BaseExtents []Extent
	// OwnExtents are at most 128 ranges that cover every page that differs
	// from the base.
	OwnExtents []Extent
}

// An Image is an open snapshot. It stays readable until it is closed, whatever
// is removed or collected meanwhile.
type Image struct {
	ID     ID
	State  []byte
	Layout Layout
	// Manifest and Packs are all that another process needs to read it.
	Manifest []byte
	Packs    []*os.File

	reader *frames.Reader
}

// Load opens a snapshot, at a cost that depends on neither its size nor its
// history.
func (s *Store) Load(id ID) (*Image, error) {
	r, err := s.record(id)
	if err != nil {
		return nil, err
	}
	img := &Image{
		ID: id, State: r.State, Manifest: r.raw,
		Layout: Layout{publicID(r.Base), r.BaseExtents, r.OwnExtents},
	}
	sources := make([]io.ReaderAt, len(r.Packs))
	for i, pack := range r.Packs {
		f, err := s.openPack(pack)
		if err != nil {
			img.Close()
			return nil, named(id, err)
		}
		img.Packs, sources[i] = append(img.Packs, f), f
	}
	if img.reader, err = r.Reader(sources); err != nil {
		img.Close()
		return nil, err
	}
	return img, nil
}

func (s *Store) packPath(id frames.ID) string { return s.path(packDir, id.String()) }

func (s *Store) openPack(id frames.ID) (*os.File, error) {
	f, err := openRead(s.packPath(id))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, frames.Damaged("pack %s is missing", id)
	}
	return f, err
}

// Reader returns the reader of the image's spaces.
func (img *Image) Reader() *frames.Reader { return img.reader }

// Close closes the image's packs.
func (img *Image) Close() error {
	var errs []error
	for _, f := range img.Packs {
		errs = append(errs, f.Close())
	}
	img.Packs = nil
	return errors.Join(errs...)
}
