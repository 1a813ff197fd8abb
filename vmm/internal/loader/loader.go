// Package loader puts a kernel in RAM as the x86 64-bit boot protocol asks.
package loader

import (
	"encoding/binary"
	"fmt"

	"github.com/torpor/torpor/kvm"
	"github.com/torpor/torpor/memmap"
)

var le = binary.LittleEndian

// Low memory.
const (
	gdtAddr     = 0x500
	paramsAddr  = 0x7000
	stackTop    = 0x9000
	tablesAddr  = 0x9000 // three pages
	cmdlineAddr = 0x20000
	lowEnd      = 0x9fc00
	highMemory  = 1 << 20

	maxCmdline = 2047
	// headroom is what Linux needs to start, beyond itself and two copies of its initramfs.
	headroom = 24 << 20
)

// Offsets in struct boot_params.
const (
	rsdpPointer    = 0x070
	e820Count      = 0x1e8
	setupHeader    = 0x1f1
	loaderType     = 0x210
	initrdPointer  = 0x218
	initrdSize     = 0x21c
	cmdlinePointer = 0x228
	setupHeaderEnd = 0x290
	e820Table      = 0x2d0
)

// Check returns an error unless Load would take this kernel, with this many bytes of RAM.
func Check(ram int64, kernel, initrd []byte) error {
	_, _, err := place(ram, kernel, initrd)
	return err
}

func place(ram int64, kernel, initrd []byte) (img *image, initrdAddr uint64, err error) {
	if img, err = parse(kernel); err != nil {
		return nil, 0, err
	}
	top, need := uint64(min(ram, 2<<30)), img.end // older kernels want the initramfs below 2 GiB
	if len(initrd) > 0 {
		need += 2*uint64(len(initrd)) + headroom
	}
	if top < need {
		return nil, 0, fmt.Errorf("%d MiB is too little RAM: this kernel and its initramfs need at least %d MiB", ram>>20, need>>20+1)
	}
	return img, (top - uint64(len(initrd))) &^ (memmap.PageSize - 1), nil
}

// Load copies a kernel and what it needs into RAM, and returns the registers to enter it with.
func Load(ram *memmap.RAM, kernel, initrd []byte, cmdline string, rsdp uint64) (*kvm.Regs, error) {
	img, initrdAddr, err := place(ram.Size(), kernel, initrd)
	if err != nil {
		return nil, err
	}
	if len(cmdline) > maxCmdline {
		return nil, fmt.Errorf("the kernel's command line has %d bytes, and the limit is %d", len(cmdline), maxCmdline)
	}
	params := make([]byte, memmap.PageSize)
	copy(params[0x1fe:], "\x55\xaa\x00\x00HdrS\x0f\x02") // a vmlinux brings no header of its own
	copy(params[setupHeader:], img.header)
	params[loaderType] = 0xff
	le.PutUint64(params[rsdpPointer:], rsdp)
	le.PutUint32(params[cmdlinePointer:], cmdlineAddr)
	if len(initrd) > 0 {
		le.PutUint32(params[initrdPointer:], uint32(initrdAddr))
		le.PutUint32(params[initrdSize:], uint32(len(initrd)))
		img.segments = append(img.segments, segment{initrdAddr, initrd})
	}
	describeRAM(params, ram)

	for _, s := range append(img.segments, segment{paramsAddr, params}, segment{cmdlineAddr, []byte(cmdline)},
		segment{gdtAddr, gdt()}, segment{tablesAddr, identityMap()}) {
		if err := ram.Physical().Write(s.data, s.addr); err != nil {
			return nil, err
		}
	}
	return &kvm.Regs{RIP: img.entry, RSI: paramsAddr, RSP: stackTop, RFLAGS: 2}, nil
}

// describeRAM fills in the E820 map.
func describeRAM(params []byte, ram *memmap.RAM) {
	const usable, reserved = 1, 2
	add := func(start, end uint64, kind uint32) {
		entry := le.AppendUint32(le.AppendUint64(le.AppendUint64(nil, start), end-start), kind)
		copy(params[e820Table+len(entry)*int(params[e820Count]):], entry)
		params[e820Count]++
	}
	add(0, lowEnd, usable)
	add(lowEnd, highMemory, reserved)
	for _, r := range ram.Regions() {
		add(max(r.Addr, highMemory), r.Addr+uint64(len(r.Mem)), usable)
	}
}

// gdt has the flat code and data segments where the protocol wants them: at 0x10 and 0x18.
func gdt() []byte {
	return le.AppendUint64(le.AppendUint64(make([]byte, 16), 0x00af9b000000ffff), 0x00cf93000000ffff)
}

// identityMap maps the first GiB with 2 MiB pages.
func identityMap() []byte {
	const page, writable, large = memmap.PageSize, 0x03, 0x80
	tables := make([]byte, 3*page)
	le.PutUint64(tables, tablesAddr+page|writable)
	le.PutUint64(tables[page:], tablesAddr+2*page|writable)
	for i := range uint64(512) {
		le.PutUint64(tables[2*page+8*i:], i<<21|writable|large)
	}
	return tables
}

// LongMode changes a vCPU's power-on registers to those that the kernel is entered with.
func LongMode(s *kvm.Sregs) {
	const (
		cr0PE, cr0ET, cr0NE, cr0PG = 1 << 0, 1 << 4, 1 << 5, 1 << 31
		cr4PAE                     = 1 << 5
		eferLME, eferLMA           = 1 << 8, 1 << 10
	)
	data := kvm.Segment{Limit: 0xffffffff, Selector: 0x18, Type: 3, Present: 1, DB: 1, S: 1, G: 1}
	s.CS = kvm.Segment{Limit: 0xffffffff, Selector: 0x10, Type: 11, Present: 1, S: 1, L: 1, G: 1}
	s.DS, s.ES, s.FS, s.GS, s.SS = data, data, data, data, data
	s.GDT = kvm.Table{Base: gdtAddr, Limit: 31}
	s.IDT = kvm.Table{}
	s.CR0, s.CR3, s.CR4, s.EFER = cr0PE|cr0ET|cr0NE|cr0PG, tablesAddr, cr4PAE, eferLME|eferLMA
}
