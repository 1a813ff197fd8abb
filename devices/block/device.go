// Package block is a virtio block device (section 5.2). Each request is finished
// before the next is taken, so it has no state of its own.
package block

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/torpor/torpor/devices/virtio"
)

// Size is the logical block size. A disk sees only whole, aligned blocks.
const Size = 4096

const (
	sectorSize = 512
	serialSize = 20
	// chunkSize bounds the buffer, whatever the size of a request.
	chunkSize = 128 << 10
	// A request is at most maxSegments buffers of maxSegmentSize, which bounds how long it delays a pause.
	maxSegments    = 126
	maxSegmentSize = 256 << 10
	maxDiscard     = 1 << 30

	featureSizeMax  = 1 << 1
	featureSegMax   = 1 << 2
	featureReadOnly = 1 << 5
	featureBlkSize  = 1 << 6
	featureFlush    = 1 << 9
	featureDiscard  = 1 << 13

	typeRead    = 0
	typeWrite   = 1
	typeFlush   = 4
	typeGetID   = 8
	typeDiscard = 11

	statusOK          = 0
	statusIOError     = 1
	statusUnsupported = 2
)

// Disk is a read-only disk.
type Disk interface {
	io.ReaderAt
	Size() int64
}

// WritableDisk is a disk that the guest may change.
type WritableDisk interface {
	Disk
	io.WriterAt
	// Discard makes a range read as zeros.
	Discard(off, n int64) error
	// Sync makes every finished write durable.
	Sync() error
}

var (
	errBadRequest  = errors.New("bad request")
	errUnsupported = errors.New("unsupported request")
)

// Device serves one disk, which is writable if it is a WritableDisk.
type Device struct {
	serial string
	disk   Disk
	failed func(error)
	buffer []byte
}

// New returns a device that the guest can find by its serial number.
// failed hears of each error of the disk itself, which the guest sees as an I/O error.
func New(serial string, disk Disk, failed func(error)) *Device {
	return &Device{serial: serial, disk: disk, failed: failed}
}

// Info implements virtio.Device.
func (d *Device) Info() virtio.Info {
	le, config := binary.LittleEndian, make([]byte, 60)
	le.PutUint64(config[0:], uint64(d.disk.Size()/Size*(Size/sectorSize)))
	le.PutUint32(config[8:], maxSegmentSize)
	le.PutUint32(config[12:], maxSegments)
	le.PutUint32(config[20:], Size)
	le.PutUint32(config[36:], maxDiscard/sectorSize)
	le.PutUint32(config[40:], 1) // one range in a discard
	le.PutUint32(config[44:], Size/sectorSize)
	features := uint64(featureSizeMax | featureSegMax | featureBlkSize)
	if _, ok := d.disk.(WritableDisk); ok {
		features |= featureFlush | featureDiscard
	} else {
		features |= featureReadOnly
	}
	return virtio.Info{Type: 2, Features: features, Queues: 1, Config: config}
}

// Process implements virtio.Device.
func (d *Device) Process(queues []*virtio.Queue) error {
	return queues[0].Drain(func(c *virtio.Chain) error {
		var header [16]byte
		if _, err := io.ReadFull(c, header[:]); err != nil || c.Writable() == 0 {
			return errors.New("block request has no header or no status byte")
		}
		status := []byte{statusOK}
		switch err := d.serve(c, binary.LittleEndian.Uint32(header[:]), binary.LittleEndian.Uint64(header[8:])); {
		case errors.Is(err, errUnsupported):
			status[0] = statusUnsupported
		case err != nil:
			status[0] = statusIOError
		}
		c.Skip(c.Writable() - 1)
		_, err := c.Write(status)
		return err
	})
}

func (d *Device) serve(c *virtio.Chain, kind uint32, sector uint64) error {
	disk, writable := d.disk.(WritableDisk)
	switch {
	case kind == typeRead:
		return d.chunks(sector, c.Writable()-1, func(p []byte, off int64) error {
			if n, err := d.disk.ReadAt(p, off); n < len(p) {
				return d.report(err)
			}
			_, err := c.Write(p)
			return err
		})
	case kind == typeGetID:
		serial := make([]byte, min(serialSize, c.Writable()-1))
		copy(serial, d.serial)
		_, err := c.Write(serial)
		return err
	case kind != typeWrite && kind != typeFlush && kind != typeDiscard:
		return errUnsupported
	case !writable:
		return errBadRequest
	case kind == typeWrite:
		return d.chunks(sector, c.Readable(), func(p []byte, off int64) error {
			if _, err := io.ReadFull(c, p); err != nil {
				return err
			}
			_, err := disk.WriteAt(p, off)
			return d.report(err)
		})
	case kind == typeFlush:
		return d.report(disk.Sync())
	default:
		return d.discard(c, disk)
	}
}

func (d *Device) discard(c *virtio.Chain, disk WritableDisk) error {
	le := binary.LittleEndian
	var request [16]byte
	if _, err := io.ReadFull(c, request[:]); err != nil {
		return err
	}
	if c.Readable() > 0 || le.Uint32(request[12:]) != 0 {
		return errUnsupported
	}
	n := int64(le.Uint32(request[8:])) * sectorSize
	off, ok := d.locate(le.Uint64(request[:]), n)
	if !ok || n > maxDiscard {
		return errBadRequest
	}
	return d.report(disk.Discard(off, n))
}

// locate returns the offset of n bytes at a sector, if they are whole blocks of the disk.
func (d *Device) locate(sector uint64, n int64) (off int64, ok bool) {
	size := d.disk.Size()
	if sector > uint64(size/sectorSize) {
		return 0, false
	}
	off = int64(sector) * sectorSize
	return off, n <= size-off && (off|n)%Size == 0
}

func (d *Device) chunks(sector uint64, n int, move func(p []byte, off int64) error) error {
	off, ok := d.locate(sector, int64(n))
	if !ok || n > maxSegments*maxSegmentSize {
		return errBadRequest
	}
	if need := min(n, chunkSize); len(d.buffer) < need {
		d.buffer = make([]byte, need)
	}
	for n > 0 {
		p := d.buffer[:min(n, chunkSize)]
		if err := move(p, off); err != nil {
			return err
		}
		off, n = off+int64(len(p)), n-len(p)
	}
	return nil
}

func (d *Device) report(err error) error {
	if err != nil {
		d.failed(fmt.Errorf("disk %q: %w", d.serial, err))
	}
	return err
}
