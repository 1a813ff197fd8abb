package net

import (
	"bytes"
	"fmt"
	"slices"
)

// State is a device's saved state. Frames on their way are not in it: a network may lose those.
type State struct {
	Flows []Flow `json:"flows,omitempty"`
}

// Flow is one of the guest's TCP connections, as of the last segment that the guest sent on it.
type Flow struct {
	// ID is the guest's address, the peer's, the guest's port and the peer's. It is set only in a State.
	ID     [12]byte           `json:"id"`
	Link   [ethernetSize]byte `json:"link"`
	Open   bool               `json:"open,omitempty"` // the guest has acknowledged something
	Seq    uint32             `json:"seq"`
	Ack    uint32             `json:"ack"`
	Window uint16             `json:"window"`
	// Closing says that the peer has sent its FIN, which the number End acknowledges.
	Closing bool   `json:"closing,omitempty"`
	End     uint32 `json:"end,omitempty"`
}

// State returns the state of a device whose transport is paused.
func (d *Device) State() State {
	d.mu.Lock()
	defer d.mu.Unlock()
	var state State
	for id, f := range d.flows {
		saved := *f
		saved.ID = id
		state.Flows = append(state.Flows, saved)
	}
	slices.SortFunc(state.Flows, func(a, b Flow) int { return bytes.Compare(a.ID[:], b.ID[:]) })
	return state
}

// Restore is New for a device that continues from a saved state.
func Restore(state State) (*Device, error) {
	if len(state.Flows) > maxFlows {
		return nil, fmt.Errorf("network device has %d saved connections, and the limit is %d", len(state.Flows), maxFlows)
	}
	d := New()
	for _, f := range state.Flows {
		d.flows[f.ID] = &f
	}
	return d, nil
}
