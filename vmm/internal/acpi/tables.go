// Package acpi builds the tables that describe the machine: hardware-reduced ACPI 6.5, with no PCI,
// no PIT and no RTC.
package acpi

import (
	"fmt"
	"slices"
)

// The fixed parts of the machine.
const (
	// Base is where the tables go. The root pointer comes first, where a BIOS would have it.
	Base = 0xe0000
	// GenerationAddr is the place of the 16-byte VM generation id.
	GenerationAddr = 0xdf000
	// GenerationIRQ tells the guest that the generation id has changed.
	GenerationIRQ = 23

	SerialPort = 0x3f8
	SerialIRQ  = 4

	// SleepPort takes a write when the guest powers off, and ResetPort when it reboots.
	SleepPort = 0x600
	ResetPort = 0x601
	// SleepEnable is the bit of SleepPort that starts the sleep.
	SleepEnable = 1 << 5

	localAPIC  = 0xfee00000
	ioAPIC     = 0xfec00000
	headerSize = 36
	oem        = "TORPOR"
)

// Virtio is where a virtio-mmio device sits.
type Virtio struct{ Addr, Size, IRQ uint32 }

// Tables returns the bytes to put at Base.
func Tables(cpus int, devices []Virtio) []byte {
	out := make([]byte, headerSize) // room for the root pointer, which is the same size
	place := func(table []byte) uint64 {
		out = append(out, make([]byte, -len(out)&15)...)
		out = append(out, table...)
		return uint64(Base + len(out) - len(table))
	}
	fixed := place(fadt(place(dsdt(devices))))
	interrupts := place(madt(cpus))
	root := place(table("XSDT", 1, le.AppendUint64(le.AppendUint64(nil, fixed), interrupts)))

	copy(out, "RSD PTR \x00"+oem+"\x02")
	le.PutUint32(out[20:], headerSize)
	le.PutUint64(out[24:], root)
	out[8] = checksum(out[:20])
	out[32] = checksum(out[:headerSize])
	return out
}

func checksum(b []byte) (sum byte) {
	for _, c := range b {
		sum -= c
	}
	return sum
}

func table(signature string, revision byte, body []byte) []byte {
	t := le.AppendUint32([]byte(signature), uint32(headerSize+len(body)))
	t = slices.Concat(t, []byte{revision, 0}, []byte(oem+oem+"VM\x01\x00\x00\x00TRPR\x01\x00\x00\x00"), body)
	t[9] = checksum(t)
	return t
}

// fadt is the table of section 5.2.9.
func fadt(dsdt uint64) []byte {
	const (
		noVGA, noRTC                        = 1 << 2, 1 << 5
		noButtons, resetRegister, hwReduced = 3 << 4, 1 << 10, 1 << 20
	)
	t := make([]byte, 276)
	port := func(off int, port uint64) { // a Generic Address Structure for one byte of I/O space
		copy(t[off:], le.AppendUint64([]byte{1, 8, 0, 1}, port))
	}
	le.PutUint16(t[109:], noVGA|noRTC)
	le.PutUint32(t[112:], noButtons|resetRegister|hwReduced)
	port(116, ResetPort)
	t[128] = 1 // the value that resets
	t[131] = 5 // the minor version
	le.PutUint64(t[140:], dsdt)
	port(244, SleepPort) // control
	port(256, SleepPort) // status
	return table("FACP", 6, t[headerSize:])
}

// madt is the table of section 5.2.12.
func madt(cpus int) []byte {
	body := le.AppendUint32(le.AppendUint32(nil, localAPIC), 0)
	for id := range byte(cpus) {
		body = append(body, 0, 8, id, id, 1, 0, 0, 0) // an enabled local APIC
	}
	body = le.AppendUint32(le.AppendUint32(append(body, 1, 12, 0, 0), ioAPIC), 0)
	return table("APIC", 6, body)
}

func dsdt(virtio []Virtio) []byte {
	const generationChanged = 0x80
	devices := [][]byte{
		device("COM1", name("_HID", text("PNP0501")), name("_CRS", resources(ioPorts(SerialPort, 8), interrupt(SerialIRQ)))),
		device("VGEN", name("_HID", text("VMGENCTR")), name("_CID", text("VM_Gen_Counter")),
			name("ADDR", list(integer(GenerationAddr), integer(0)))),
		device("GED_", name("_HID", text("ACPI0013")), name("_CRS", resources(interrupt(GenerationIRQ))),
			method("_EVT", 1, notify("VGEN", generationChanged))),
	}
	for i, v := range virtio {
		devices = append(devices, device(fmt.Sprintf("V%03d", i), name("_HID", text("LNRO0005")), name("_UID", integer(uint32(i))),
			name("_CRS", resources(memory32(v.Addr, v.Size), interrupt(v.IRQ)))))
	}
	return table("DSDT", 2, append(scope(`\_SB_`, devices...), name("_S5_", list(integer(5), integer(0)))...))
}
