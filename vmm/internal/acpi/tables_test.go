package acpi

import (
	"bytes"
	"testing"
)

// That Linux takes the tables is tested by every boot. It only warns of a bad checksum.
func TestEveryTableIsLinkedAndSumsToZero(t *testing.T) {
	all := Tables(8, make([]Virtio, 7))
	at := func(pointer []byte, signature string) []byte {
		table := all[le.Uint64(pointer)-Base:]
		if table = table[:le.Uint32(table[4:])]; string(table[:4]) != signature || checksum(table) != 0 {
			t.Errorf("%s: signature %q, sum %d", signature, table[:4], checksum(table))
		}
		return table
	}
	if checksum(all[:20]) != 0 || checksum(all[:36]) != 0 {
		t.Error("the root pointer has a bad checksum")
	}
	root := at(all[24:], "XSDT")
	if n := len(at(root[44:], "APIC")); n != 44+8*8+12 {
		t.Errorf("the MADT has %d bytes", n)
	}
	if n := bytes.Count(at(at(root[36:], "FACP")[140:], "DSDT"), []byte("LNRO0005")); n != 7 {
		t.Errorf("the DSDT has %d virtio devices", n)
	}
}
