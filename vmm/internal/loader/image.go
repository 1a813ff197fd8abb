package loader

import (
	"bytes"
	"errors"
	"fmt"
)

// maxKernelEnd is the end of what the boot page tables map.
const maxKernelEnd = 1 << 30

var errNotKernel = errors.New("the kernel is neither a bzImage nor an x86-64 ELF file")

// segment is a part of the kernel's file and its place in RAM.
type segment struct {
	addr uint64
	data []byte
}

// image is a kernel, ready to copy.
type image struct {
	segments []segment
	entry    uint64
	end      uint64 // of the RAM that the kernel takes as it starts
	header   []byte // a bzImage's setup header
}

func parse(file []byte) (*image, error) {
	switch {
	case len(file) >= 64 && bytes.HasPrefix(file, []byte("\x7fELF")):
		return parseELF(file)
	case len(file) >= 0x400 && string(file[0x202:0x206]) == "HdrS":
		return parseBzImage(file)
	}
	return nil, errNotKernel
}

// parseELF reads the program headers alone. debug/elf would bring DWARF and two decompressors into the VM's process.
func parseELF(file []byte) (*image, error) {
	const class64, littleEndian, amd64, load, entrySize = 2, 1, 62, 1, 56
	if file[4] != class64 || file[5] != littleEndian || le.Uint16(file[18:]) != amd64 || le.Uint16(file[54:]) != entrySize {
		return nil, errNotKernel
	}
	table, ok := slice(file, le.Uint64(file[32:]), entrySize*uint64(le.Uint16(file[56:])))
	if !ok {
		return nil, errors.New("the kernel is truncated in its program headers")
	}
	img, entered := &image{entry: le.Uint64(file[24:])}, false
	for ; len(table) > 0; table = table[entrySize:] {
		addr, size := le.Uint64(table[24:]), le.Uint64(table[40:])
		if le.Uint32(table) != load || size == 0 {
			continue
		}
		data, ok := slice(file, le.Uint64(table[8:]), le.Uint64(table[32:]))
		if !ok || uint64(len(data)) > size {
			return nil, errors.New("the kernel is truncated in a segment")
		}
		if err := img.add(addr, size, data); err != nil {
			return nil, err
		}
		entered = entered || img.entry-addr < size
	}
	if !entered {
		return nil, errors.New("the ELF file is not a kernel: its entry point is no physical address in it")
	}
	return img, nil
}

// parseBzImage follows the kernel's Documentation/arch/x86/boot.rst.
func parseBzImage(file []byte) (*image, error) {
	const has64BitEntry, entryOffset = 1, 0x200
	if le.Uint16(file[0x206:]) < 0x20c || file[0x236]&has64BitEntry == 0 {
		return nil, errors.New("the bzImage has no 64-bit entry point")
	}
	sectors := int(file[setupHeader])
	if sectors == 0 {
		sectors = 4
	}
	start := (sectors + 1) * 512
	if len(file)-start < max(entryOffset+1, 16*int(le.Uint32(file[0x1f4:]))-15) {
		return nil, errors.New("the bzImage is truncated")
	}
	addr, data := le.Uint64(file[0x258:]), file[start:]
	img := &image{entry: addr + entryOffset, header: file[setupHeader:min(0x202+int(file[0x201]), setupHeaderEnd)]}
	return img, img.add(addr, max(uint64(le.Uint32(file[0x260:])), uint64(len(data))), data)
}

func (img *image) add(addr, size uint64, data []byte) error {
	if addr < highMemory || addr > maxKernelEnd || size > maxKernelEnd-addr {
		return fmt.Errorf("the kernel loads %d bytes at %#x, which is not between 1 MiB and 1 GiB", size, addr)
	}
	img.segments, img.end = append(img.segments, segment{addr, data}), max(img.end, addr+size)
	return nil
}

func slice(file []byte, off, n uint64) ([]byte, bool) {
	if off > uint64(len(file)) || n > uint64(len(file))-off {
		return nil, false
	}
	return file[off:][:n], true
}
