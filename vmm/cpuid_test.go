package vmm

import (
	"errors"
	"strings"
	"testing"
)

func TestBaselinesMoveGuestsToOlderHosts(t *testing.T) {
	const avx, sse42, all = 1 << 28, 1 << 20, ^uint32(0)
	newest := cpuid{{Function: 1, ECX: all}, {Function: 7, EBX: all}}
	v2, _ := newest.limit("x86-64-v2")
	v3, _ := newest.limit("X86-64-V3")
	if got := *v2.at(word{1, 0, ecx}) & (avx | sse42); got != sse42 {
		t.Errorf("v2 has %#x of AVX and SSE4.2, want SSE4.2 alone", got)
	}
	if err := errors.Join(v3.covers(v2), newest.covers(v3)); err != nil {
		t.Errorf("a newer host refuses an older guest: %v", err)
	}
	if err := v2.covers(v3); !errors.Is(err, ErrIncompatibleCPU) || !strings.Contains(err.Error(), "CPUID 0x1.0 ECX bit 28") {
		t.Errorf("a v2 host and a v3 guest: %v", err)
	}
	if err := append(cpuid{{EBX: 1}}, newest...).covers(v2); !errors.Is(err, ErrIncompatibleCPU) {
		t.Errorf("another vendor: %v", err)
	}
}

func TestEachCPUIsACoreOfOnePackage(t *testing.T) {
	got := cpuid{{Function: 1, EBX: 0xffffffff}}.forCPU(4, 6)
	if b := *got.at(word{1, 0, ebx}); b != 0x0408ffff {
		t.Errorf("leaf 1 EBX is %#x, want APIC id 4 of 8", b)
	}
	if id, cores, shift := *got.at(word{0xb, 1, edx}), *got.at(word{0xb, 1, ebx}), *got.at(word{0xb, 1, eax}); id != 4 || cores != 6 || shift != 3 {
		t.Errorf("leaf 0xb has id %d, %d cores, shift %d", id, cores, shift)
	}
}

func TestHalfOfAMXIsNeverOffered(t *testing.T) {
	// Sapphire Rapids under Linux 6.1 lists TILECFG without TILEDATA.
	got := cpuid{{Function: 7, EDX: mask(22, 23, 24, 25)}, {Function: 0xd, EAX: 0x202e7}, {Function: 0x1d, EAX: 1}}.hide()
	if xcr0, flags := *got.at(word{0xd, 0, eax}), *got.at(word{7, 0, edx}); xcr0 != 0x2e7 || flags != mask(23) || len(got) != 2 {
		t.Errorf("XCR0 may be %#x, leaf 7 EDX is %#x, and %d leaves are left", xcr0, flags, len(got))
	}
}
