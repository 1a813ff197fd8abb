package kvm

import (
	"fmt"
	"slices"
)

// Part is a piece of a vCPU's state that is saved and loaded as the bytes of its C struct.
type Part struct{ get, set request }

// The parts, each named for its struct.
var (
	PartMPState   = Part{getMPState, setMPState}     // kvm_mp_state
	PartRegs      = Part{getRegs, setRegs}           // kvm_regs
	PartSregs     = Part{getSregs, setSregs}         // kvm_sregs
	PartXSave     = Part{getXSave, setXSave}         // kvm_xsave
	PartXCRs      = Part{getXCRs, setXCRs}           // kvm_xcrs
	PartDebugRegs = Part{getDebugRegs, setDebugRegs} // kvm_debugregs
	PartLAPIC     = Part{getLAPIC, setLAPIC}         // kvm_lapic_state
	PartEvents    = Part{getEvents, setEvents}       // kvm_vcpu_events
)

// layout returns the request that reads a part on this host, and the part's size here.
func (c *VCPU) layout(p Part) (request, int) {
	if p == PartXSave && c.xsaveSize > 0 {
		return getXSave2, c.xsaveSize
	}
	return p.get, p.get.size()
}

// Get returns a part without its trailing zeros, which are most of it.
func (c *VCPU) Get(p Part) ([]byte, error) {
	get, size := c.layout(p)
	data := make([]byte, size)
	if _, err := call(get, c.fd, &data[0]); err != nil {
		return nil, err
	}
	for size > 0 && data[size-1] == 0 {
		size--
	}
	return data[:size], nil
}

// Set loads a part that Get returned.
func (c *VCPU) Set(p Part, data []byte) error {
	_, size := c.layout(p)
	if len(data) > size {
		return fmt.Errorf("%s: state has %d bytes, and this host takes %d", p.set.name, len(data), size)
	}
	whole := make([]byte, size)
	copy(whole, data)
	_, err := call(p.set, c.fd, &whole[0])
	return err
}

// SetRegs sets the general registers.
func (c *VCPU) SetRegs(regs *Regs) error {
	_, err := call(setRegs, c.fd, regs)
	return err
}

// Regs returns the general registers.
func (c *VCPU) Regs() (*Regs, error) {
	regs := new(Regs)
	_, err := call(getRegs, c.fd, regs)
	return regs, err
}

// Sregs returns the segment and control registers.
func (c *VCPU) Sregs() (*Sregs, error) {
	sregs := new(Sregs)
	_, err := call(getSregs, c.fd, sregs)
	return sregs, err
}

// SetSregs sets the segment and control registers.
func (c *VCPU) SetSregs(sregs *Sregs) error {
	_, err := call(setSregs, c.fd, sregs)
	return err
}

// SetCPUID sets what the CPUID instruction returns. It must come before the first Run.
func (c *VCPU) SetCPUID(entries []CPUIDEntry) error {
	if len(entries) > maxCPUIDEntries {
		return fmt.Errorf("%s: %d leaves, and the limit is %d", setCPUID2.name, len(entries), maxCPUIDEntries)
	}
	table := &cpuidTable{count: uint32(len(entries))}
	copy(table.entries[:], entries)
	_, err := call(setCPUID2, c.fd, table)
	return err
}

// MSRs reads the named MSRs, in order, and leaves out those that this vCPU does not have.
func (c *VCPU) MSRs(indexes []uint32) ([]MSR, error) {
	var msrs []MSR
	table := new(msrTable)
	for len(indexes) > 0 {
		table.count = uint32(min(len(indexes), maxMSRs))
		for i, index := range indexes[:table.count] {
			table.entries[i] = MSR{Index: index}
		}
		n, err := call(getMSRs, c.fd, table)
		if err != nil {
			return nil, err
		}
		msrs = append(msrs, table.entries[:n]...)
		if n < int(table.count) { // KVM stops at the first that it cannot read
			n++
		}
		indexes = indexes[n:]
	}
	return msrs, nil
}

// SetMSRs writes MSRs in order, and returns those that KVM refused.
// The ioctl itself stops at the first of them, and still succeeds.
func (c *VCPU) SetMSRs(msrs []MSR) (refused []MSR, err error) {
	table := new(msrTable)
	for batch := range slices.Chunk(msrs, maxMSRs) {
		for len(batch) > 0 {
			table.count = uint32(copy(table.entries[:], batch))
			n, err := call(setMSRs, c.fd, table)
			if err != nil {
				return nil, err
			}
			if n < len(batch) {
				refused = append(refused, batch[n])
				n++
			}
			batch = batch[n:]
		}
	}
	return refused, nil
}

// TSCKHz returns the frequency of the guest's time-stamp counter.
func (c *VCPU) TSCKHz() (uint32, error) {
	khz, err := getTSCKHz.value(c.fd, 0)
	return uint32(khz), err
}

// SetTSCKHz sets the frequency of the guest's time-stamp counter.
func (c *VCPU) SetTSCKHz(khz uint32) error {
	_, err := setTSCKHz.value(c.fd, uintptr(khz))
	return err
}

// TSCOffset returns the guest's time-stamp counter less the host's. It needs Linux 5.16.
func (c *VCPU) TSCOffset() (uint64, error) {
	offset := new(uint64)
	_, err := call(getDeviceAttr, c.fd, &deviceAttr{addr: offset})
	return *offset, err
}

// SetTSCOffset sets what TSCOffset returns.
func (c *VCPU) SetTSCOffset(offset uint64) error {
	_, err := call(setDeviceAttr, c.fd, &deviceAttr{addr: &offset})
	return err
}
