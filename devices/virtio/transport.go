package virtio

import (
	"bytes"
	"fmt"
	"sync"
	"sync/atomic"
)

// Feature bits that the transport offers for every device (section 6).
const (
	featureIndirect = 1 << 28
	featureEventIdx = 1 << 29
	featureVersion1 = 1 << 32
)

// Device status bits (section 2.1).
const (
	statusDriverOK   = 4
	statusFeaturesOK = 8
	statusNeedsReset = 64
)

// Causes of an interrupt (section 4.2.2).
const (
	interruptUsed   = 1
	interruptConfig = 2
)

// maxPrompt is the most bytes that a guest can send at once, and not count as streaming.
const maxPrompt = 16 << 10

// Host is what a transport needs of its machine.
type Host struct {
	Memory Memory
	// Interrupt raises the device's edge-triggered interrupt.
	Interrupt func()
	// Broken, if set, is called with the reason when a device went into the needs-reset state.
	Broken func(error)
}

// Transport connects a Device to a guest. It has no goroutine while it is idle.
type Transport struct {
	device Device
	info   Info
	host   Host
	// interrupts is apart from mu so that a vCPU can take an interrupt while the device works.
	interrupts atomic.Uint32
	// streaming says that the guest last sent more than maxPrompt at once. It had better go on sending while the device works.
	streaming atomic.Bool

	mu        sync.Mutex // held during Process, and for the fields below it
	regs      Registers
	queues    []*Queue
	announced []byte // see State.Config

	schedule sync.Mutex // for the fields below it
	idle     sync.Cond  // signalled when working goes false
	paused   bool
	kicked   bool
	working  bool
}

// New returns a paused transport for a device that the guest has yet to find.
func New(device Device, host Host) *Transport {
	t := &Transport{device: device, info: device.Info(), host: host, paused: true}
	t.idle.L, t.announced = &t.schedule, t.info.Config
	t.info.Features |= featureIndirect | featureEventIdx | featureVersion1
	for range t.info.Queues {
		t.queues = append(t.queues, &Queue{mem: host.Memory})
	}
	if waker, ok := device.(Waker); ok {
		waker.SetKick(t.kick)
	}
	return t
}

// Pause returns once the device has stopped touching guest memory.
func (t *Transport) Pause() {
	t.schedule.Lock()
	defer t.schedule.Unlock()
	t.paused = true
	for t.working {
		t.idle.Wait()
	}
}

// Resume lets the device work, and has it look at every queue: a notification
// that came just before a pause is in no saved state.
func (t *Transport) Resume() {
	t.schedule.Lock()
	t.paused = false
	t.schedule.Unlock()
	t.kick()
}

func (t *Transport) kick() {
	if t.claim() {
		go t.work()
	}
}

// notify is kick for a vCPU, which does one round of a prompt device's work itself.
func (t *Transport) notify() {
	if !t.info.Prompt || t.streaming.Load() {
		t.kick()
		return
	}
	if !t.claim() {
		return
	}
	if more := t.round(); more {
		go t.work()
	}
}

// claim notes that there is work, and reports whether it falls to the caller.
func (t *Transport) claim() bool {
	t.schedule.Lock()
	defer t.schedule.Unlock()
	if t.working || t.paused {
		t.kicked = true
		return false
	}
	t.working, t.kicked = true, false
	return true
}

func (t *Transport) work() {
	for t.round() {
	}
}

// round does the work that was claimed. It reports whether there is more, which is then claimed too.
func (t *Transport) round() bool {
	again := t.process()
	t.schedule.Lock()
	defer t.schedule.Unlock()
	t.working, t.kicked = (again || t.kicked) && !t.paused, false
	if !t.working {
		t.idle.Broadcast()
	}
	return t.working
}

// process runs the device once, and reports whether it left work undone.
func (t *Transport) process() (again bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.regs.Status&(statusDriverOK|statusFeaturesOK|statusNeedsReset) != statusDriverOK|statusFeaturesOK {
		return false
	}
	for _, q := range t.queues {
		q.features, q.budget, q.again, q.sent = t.regs.Features, MaxQueueSize/4, false, 0
	}
	err := t.device.Process(t.queues)
	var causes uint32
	if !bytes.Equal(t.announced, t.info.Config) {
		t.announced, causes = t.info.Config, interruptConfig
	}
	for _, q := range t.queues {
		wanted, ringErr := q.wantsInterrupt()
		if wanted {
			causes |= interruptUsed
		}
		if err == nil {
			err = ringErr
		}
		if q.sent > 0 {
			t.streaming.Store(q.sent > maxPrompt)
		}
		again = again || q.again
	}
	if err != nil {
		t.regs.Status |= statusNeedsReset
		causes |= interruptConfig
		if t.host.Broken != nil {
			t.host.Broken(fmt.Errorf("virtio device %d: %w", t.info.Type, err))
		}
	}
	if causes != 0 {
		t.interrupts.Or(causes)
		t.host.Interrupt()
	}
	return again
}
