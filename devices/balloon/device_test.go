package balloon

import (
	"errors"
	"testing"

	"github.com/torpor/torpor/devices/virtio"
	"github.com/torpor/torpor/internal/virtiotest"
	"github.com/torpor/torpor/memmap"
)

func TestReportedPagesAreFreed(t *testing.T) {
	const addr = 32 << 20
	var d *virtiotest.Driver
	d = virtiotest.New(t, Device{Discard: func(addr, n uint64) error { return d.Memory.Discard(addr, n) }})
	if err := d.Memory.Store16(addr, 1); err != nil {
		t.Fatal(err)
	}
	d.SubmitSegments(reportingQueue, virtio.Segment{}, virtio.Segment{Addr: addr, Len: 2 << 20})
	d.Wait(reportingQueue)
	if word, err := d.Memory.Load16(addr); word != 0 || err != nil {
		t.Errorf("the page holds %d, %v", word, err)
	}
	d.SubmitSegments(reportingQueue, virtio.Segment{}, virtio.Segment{Addr: addr, Len: 1 << 30})
	if err := <-d.Broken; !errors.Is(err, memmap.ErrRange) {
		t.Errorf("a report past the end of RAM: %v", err)
	}
}
