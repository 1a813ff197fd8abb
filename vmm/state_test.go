package vmm

import (
	"encoding/json"
	"errors"
	"slices"
	"testing"

	"github.com/torpor/torpor/devices/fs"
	"github.com/torpor/torpor/devices/net"
	"github.com/torpor/torpor/devices/virtio"
	"github.com/torpor/torpor/kvm"
	"github.com/torpor/torpor/memmap"
)

// oldIntel is the vCPUs of a 3 GHz Intel host under Linux 5.15, with its clock stopped.
type oldIntel struct{ tsc uint64 }

const oldIntelPerfCaps = 0x2000

func (*oldIntel) MSRs([]uint32) ([]kvm.MSR, error) {
	return []kvm.MSR{{Index: msrPerfCaps, Value: oldIntelPerfCaps}}, nil
}

func (c *oldIntel) SetMSRs(msrs []kvm.MSR) (refused []kvm.MSR, err error) {
	for _, m := range msrs {
		if m.Index != msrTSC {
			refused = append(refused, m)
		} else if max(m.Value, c.tsc)-min(m.Value, c.tsc) >= 3e9 {
			c.tsc = m.Value
		}
	}
	return refused, nil
}

func (*oldIntel) TSCOffset() (uint64, error) { return 0, errors.ErrUnsupported }
func (*oldIntel) SetTSCOffset(uint64) error  { return errors.ErrUnsupported }

func TestAGuestYoungerThanASecondKeepsItsTSC(t *testing.T) {
	host, clock := new(oldIntel), &tsc{value: 1e9}
	if err := errors.Join(clock.load(host), clock.load(host)); err != nil || host.tsc != clock.value {
		t.Errorf("the TSC is %d, want %d: %v", host.tsc, clock.value, err)
	}
}

func TestAnMSRThatKVMWillNotTakeBackStopsNoRestore(t *testing.T) {
	if slices.Contains(msrsToSave([]uint32{msrPerfCaps}), msrPerfCaps) {
		t.Error("the host's PERF_CAPABILITIES is saved")
	}
	if err := setMSRs(new(oldIntel), kvm.MSR{Index: msrPerfCaps, Value: oldIntelPerfCaps}); err != nil {
		t.Errorf("the value that it has: %v", err)
	}
	if err := setMSRs(new(oldIntel), kvm.MSR{Index: msrPerfCaps, Value: 1}); !errors.Is(err, ErrIncompatibleCPU) {
		t.Errorf("another value: %v", err)
	}
}

type echoVolumes struct{}

func (echoVolumes) Serve(request, reply []byte) (int, bool) { return copy(reply, request), true }
func (echoVolumes) Reset()                                  {}

// FuzzState runs every device from a saved state, over RAM that begins with the given bytes.
func FuzzState(f *testing.F) {
	seed := state{Version: stateVersion, CPUID: make([]byte, cpuidRecord), IRQChips: make([][]byte, irqChips), CPUs: make([]cpuState, 1)}
	seed.Board.Serial.Input = []byte("in")
	seed.Board.Net.Flows = []net.Flow{{Open: true}}
	seed.Board.FS.Parked = []fs.Parked{{Chain: virtio.Chain{Out: []virtio.Segment{{Addr: 99, Len: 9}}}, Request: []byte("lock")}}
	seed.Board.Virtio = map[string]virtio.State{}
	for name, queues := range map[string]int{"vsock": 3, "rng": 1, "balloon": 3, "net": 2, "volumes": 2} {
		queue := virtio.QueueState{Size: 2, Ready: true, Desc: 16, Used: 64}
		seed.Board.Virtio[name] = virtio.State{Registers: virtio.Registers{Status: 15, Features: 1 << 32}, Queues: slices.Repeat([]virtio.QueueState{queue}, queues)}
	}
	saved, err := json.Marshal(seed)
	if _, invalid := decodeState(saved); err != nil || invalid != nil {
		f.Fatal(err, invalid)
	}
	// One chain is available: 64 KiB for the device to write, at 64 KiB.
	f.Add(saved, []byte{2: 1, 18: 1, 26: 1, 28: 2})
	f.Fuzz(func(t *testing.T, saved, content []byte) {
		s, err := decodeState(saved)
		if err != nil {
			return
		}
		guest := decodeCPUID(s.CPUID)
		if err := guest.forCPU(1, 2).covers(guest.forCPU(0, 2)); err != nil {
			t.Errorf("two vCPUs differ in their features: %v", err)
		}
		ram, err := memmap.New(256 << 10)
		if err != nil {
			t.Fatal(err)
		}
		defer ram.Close()
		if _, err := ram.WriteAt(content, 0); err != nil {
			return
		}
		b := new(board)
		devices, err := b.makeDevices(Config{RAM: ram, Volumes: echoVolumes{}}, &s.Board, func() {})
		if err != nil {
			return
		}
		defer b.close()
		for name, device := range devices {
			ran := make(chan struct{}, 1)
			transport, err := virtio.Restore(s.Board.Virtio[name], watched{device, ran}, virtio.Host{Memory: ram.Physical(), Interrupt: func() {}})
			if err != nil {
				continue
			}
			running := transport.State().Status&(4|8|64) == 4|8 // DRIVER_OK and FEATURES_OK, without NEEDS_RESET
			if transport.Resume(); running {
				<-ran
			}
			transport.Pause()
			if _, err := virtio.Restore(transport.State(), device, virtio.Host{}); err != nil {
				t.Errorf("%s saved a state that it cannot load: %v", name, err)
			}
		}
	})
}

// watched tells when its device is first run.
type watched struct {
	virtio.Device
	ran chan struct{}
}

func (w watched) Process(queues []*virtio.Queue) error {
	select {
	case w.ran <- struct{}{}:
	default:
	}
	return w.Device.Process(queues)
}
