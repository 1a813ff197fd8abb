package vmm

import (
	"math"

	"github.com/torpor/torpor/kvm"
	"github.com/torpor/torpor/memmap"
)

// CanPrefault reports whether Prefault does anything. It needs Linux 6.11, and nested paging.
func (vm *VM) CanPrefault() bool { return vm.host.preFault }

// Prefault maps the pages of RAM that a paused guest is about to touch, which spares it an exit for
// each. Those that it will write get their private copies too, and from then on count as changed.
func (vm *VM) Prefault(touched, written memmap.PageSet) error {
	if !vm.CanPrefault() {
		return nil
	}
	for first, n := range written.Runs(math.MaxInt64) {
		if err := vm.ram.Own(memmap.Extent{Off: first * memmap.PageSize, Len: n * memmap.PageSize}); err != nil {
			return err
		}
	}
	return vm.cpus[0].do(func(cpu *kvm.VCPU) error {
		for _, region := range vm.ram.Regions() {
			for first, n := range touched[region.Off/memmap.PageSize/64:][:len(region.Mem)/memmap.PageSize/64].Runs(math.MaxInt64) {
				if err := cpu.PreFault(region.Addr+uint64(first*memmap.PageSize), uint64(n*memmap.PageSize)); err != nil {
					return err
				}
			}
		}
		return nil
	})
}
