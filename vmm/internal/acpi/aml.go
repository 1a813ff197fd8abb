package acpi

import (
	"encoding/binary"
	"slices"
)

// The few AML terms that the DSDT needs (ACPI 6.5, section 20.2). Every name has four characters.

var le = binary.LittleEndian

// sized returns an opcode, then a PkgLength that counts itself, then the body.
func sized(opcode []byte, body ...[]byte) []byte {
	content := slices.Concat(body...)
	switch n := len(content); {
	case n+1 < 1<<6:
		opcode = append(opcode, byte(n+1))
	case n+2 < 1<<12:
		opcode = append(opcode, 0x40|byte(n+2)&0xf, byte((n+2)>>4))
	default:
		opcode = append(opcode, 0x80|byte(n+3)&0xf, byte((n+3)>>4), byte((n+3)>>12))
	}
	return append(opcode, content...)
}

func scope(path string, terms ...[]byte) []byte {
	return sized([]byte{0x10}, []byte(path), slices.Concat(terms...))
}

func device(id string, terms ...[]byte) []byte {
	return sized([]byte{0x5b, 0x82}, []byte(id), slices.Concat(terms...))
}

func method(id string, args byte, terms ...[]byte) []byte {
	return sized([]byte{0x14}, []byte(id), []byte{args}, slices.Concat(terms...))
}

func name(id string, value []byte) []byte { return slices.Concat([]byte{0x08}, []byte(id), value) }

func text(s string) []byte { return slices.Concat([]byte{0x0d}, []byte(s), []byte{0}) }

func integer(n uint32) []byte { return le.AppendUint32([]byte{0x0c}, n) }

func list(items ...[]byte) []byte {
	return sized([]byte{0x12}, []byte{byte(len(items))}, slices.Concat(items...))
}

func notify(id string, value uint32) []byte {
	return slices.Concat([]byte{0x86}, []byte(id), integer(value))
}

// resources is a ResourceTemplate: a buffer of descriptors (section 6.4) with an end tag.
func resources(descriptors ...[]byte) []byte {
	content := append(slices.Concat(descriptors...), 0x79, 0)
	return sized([]byte{0x11}, integer(uint32(len(content))), content)
}

func memory32(base, size uint32) []byte {
	return le.AppendUint32(le.AppendUint32([]byte{0x86, 9, 0, 1}, base), size)
}

func ioPorts(base uint16, count byte) []byte {
	return append(le.AppendUint16(le.AppendUint16([]byte{0x47, 1}, base), base), 1, count)
}

// interrupt is edge-triggered, active high and not shared.
func interrupt(gsi uint32) []byte { return le.AppendUint32([]byte{0x89, 6, 0, 3, 1}, gsi) }
