package snapshot

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/torpor/torpor/snapshot/frames"
)

// unpackBatch is how many pages are unpacked at once.
const unpackBatch = 4096

func (e cacheEntry) unpack(ctx context.Context, f file) error {
	if err := f.Truncate(frames.Pages(e.space.Size()) * PageSize); err != nil {
		return err
	}
	return e.write(ctx, f, e.walk(e.extents))
}

// write puts the pages that walk visits into f, straight from their frames. So no write is longer than a frame,
// and neither is a folio of the page cache: a later change of one page dirties its whole folio, and a touch can map it all.
func (e cacheEntry) write(ctx context.Context, f file, walk pageWalk) error {
	var mu sync.Mutex // Writers of one file would only spin on its lock in the kernel.
	return walk.inBatches(ctx, func(pages []uint32) error {
		return e.space.Prefetch(pages, func(page uint32, data []byte) error {
			mu.Lock()
			defer mu.Unlock()
			_, err := f.WriteAt(data, int64(page)*PageSize)
			return err
		})
	})
}

// runs hands fn the content of the entry's pages, in order and in runs of neighbours.
func (e cacheEntry) runs(ctx context.Context, fn func(data []byte, off int64) error) error {
	var buf []byte
	return e.walk(e.extents).inBatches(ctx, func(pages []uint32) error {
		buf = slices.Grow(buf[:0], len(pages)*PageSize)[:len(pages)*PageSize]
		err := e.space.Prefetch(pages, func(page uint32, data []byte) error {
			i, _ := slices.BinarySearch(pages, page)
			copy(buf[i*PageSize:], data)
			return nil
		})
		for first, i := 0, 1; i <= len(pages) && err == nil; i++ {
			if i == len(pages) || pages[i] != pages[i-1]+1 {
				err = fn(buf[first*PageSize:i*PageSize], int64(pages[first])*PageSize)
				first = i
			}
		}
		return err
	})
}

// A pageWalk visits pages that are not zero, in order.
type pageWalk func(visit func(page int64) error) error

// walk returns the walk of the entry's pages within extents.
func (e cacheEntry) walk(extents []Extent) pageWalk {
	return func(visit func(int64) error) error {
		visitor := frames.Visitor{Page: func(page int64, _ frames.Ref) error { return visit(page) }}
		for _, x := range extents {
			if err := e.space.Walk(x.Off/PageSize, x.End()/PageSize, visitor); err != nil {
				return err
			}
		}
		return nil
	}
}

// inBatches hands fn the pages, unpackBatch at a time.
func (walk pageWalk) inBatches(ctx context.Context, fn func(pages []uint32) error) error {
	var pages []uint32
	var failed error // kept apart, since Walk would name the snapshot twice
	flush := func() error {
		failed, pages = errors.Join(fn(pages), ctx.Err()), pages[:0]
		return failed
	}
	err := walk(func(page int64) error {
		if pages = append(pages, uint32(page)); len(pages) < unpackBatch {
			return nil
		}
		return flush()
	})
	if err != nil {
		return cmp.Or(failed, err)
	}
	return flush()
}
