package virtio

import "encoding/binary"

// WindowSize is the span of guest addresses that a transport takes.
const WindowSize = 0x1000

// The registers of section 4.2.2.
const (
	regMagic             = 0x00
	regVersion           = 0x04
	regDeviceID          = 0x08
	regDeviceFeatures    = 0x10
	regDeviceFeaturesSel = 0x14
	regDriverFeatures    = 0x20
	regDriverFeaturesSel = 0x24
	regQueueSel          = 0x30
	regQueueSizeMax      = 0x34
	regQueueSize         = 0x38
	regQueueReady        = 0x44
	regQueueNotify       = 0x50
	regInterruptStatus   = 0x60
	regInterruptAck      = 0x64
	regStatus            = 0x70
	regQueueDesc         = 0x80
	regQueueAvail        = 0x90
	regQueueUsed         = 0xa0
	regSHMLenLow         = 0xb0
	regSHMLenHigh        = 0xb4
	regConfig            = 0x100

	highHalf = 4 // added to a queue's address register
)

// Read serves the guest's read at an offset in the window.
func (t *Transport) Read(off uint64, data []byte) {
	clear(data)
	switch {
	case off >= regConfig:
		off -= regConfig
		if off < uint64(len(t.info.Config)) {
			copy(data, t.info.Config[off:])
		}
	case len(data) == 4:
		binary.LittleEndian.PutUint32(data, t.load(off))
	}
}

func (t *Transport) load(reg uint64) uint32 {
	switch reg {
	case regMagic:
		return 0x74726976 // "virt"
	case regVersion:
		return 2
	case regDeviceID:
		return t.info.Type
	case regInterruptStatus:
		return t.interrupts.Load()
	case regSHMLenLow, regSHMLenHigh:
		return ^uint32(0) // no shared memory region
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch q := t.selected(); {
	case reg == regStatus:
		return t.regs.Status
	case reg == regDeviceFeatures && t.regs.DeviceFeaturesSel < 2:
		return uint32(t.info.Features >> (32 * t.regs.DeviceFeaturesSel))
	case reg == regQueueSizeMax && q != nil:
		return MaxQueueSize
	case reg == regQueueReady && q != nil && q.Ready:
		return 1
	}
	return 0
}

// Write serves the guest's write at an offset in the window.
func (t *Transport) Write(off uint64, data []byte) {
	if len(data) != 4 || off >= regConfig {
		return
	}
	switch value := binary.LittleEndian.Uint32(data); off {
	case regQueueNotify:
		t.notify()
	case regInterruptAck:
		t.interrupts.And(^value)
	default:
		t.store(off, value)
	}
}

func (t *Transport) store(reg uint64, value uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch reg {
	case regDeviceFeaturesSel:
		t.regs.DeviceFeaturesSel = value
	case regDriverFeaturesSel:
		t.regs.DriverFeaturesSel = value
	case regDriverFeatures:
		if t.regs.DriverFeaturesSel < 2 && t.regs.Status&statusFeaturesOK == 0 {
			setHalf(&t.regs.Features, t.regs.DriverFeaturesSel == 1, value)
		}
	case regQueueSel:
		t.regs.QueueSel = value
	case regStatus:
		t.setStatus(value)
	default:
		if q := t.selected(); q != nil {
			q.store(reg, value)
		}
	}
}

func (q *QueueState) store(reg uint64, value uint32) {
	switch {
	case reg == regQueueReady:
		q.Ready = value == 1 && q.usable()
	case q.Ready: // a live queue keeps its shape
	case reg == regQueueSize:
		q.Size = uint16(value)
	case reg&^highHalf == regQueueDesc:
		setHalf(&q.Desc, reg&highHalf != 0, value)
	case reg&^highHalf == regQueueAvail:
		setHalf(&q.Avail, reg&highHalf != 0, value)
	case reg&^highHalf == regQueueUsed:
		setHalf(&q.Used, reg&highHalf != 0, value)
	}
}

func (t *Transport) setStatus(status uint32) {
	if status == 0 {
		t.regs = Registers{}
		t.interrupts.Store(0)
		for _, q := range t.queues {
			q.state, q.signalled = QueueState{}, 0
		}
		if resetter, ok := t.device.(Resetter); ok {
			resetter.Reset()
		}
		return
	}
	if t.regs.Features&^t.info.Features != 0 || t.regs.Features&featureVersion1 == 0 {
		status &^= statusFeaturesOK
	}
	t.regs.Status |= status // only a reset clears a bit
	if status&statusDriverOK != 0 {
		t.kick()
	}
}

func (t *Transport) selected() *QueueState {
	if t.regs.QueueSel >= uint32(len(t.queues)) {
		return nil
	}
	return &t.queues[t.regs.QueueSel].state
}

func setHalf(word *uint64, high bool, value uint32) {
	if high {
		*word = *word&0xffffffff | uint64(value)<<32
	} else {
		*word = *word&^0xffffffff | uint64(value)
	}
}
