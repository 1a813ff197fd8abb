package fs

import (
	"fmt"
	"slices"

	"github.com/torpor/torpor/devices/virtio"
)

// State is a device's saved state. The server's is saved apart from it, in the same pause.
type State struct {
	Parked []Parked `json:"parked,omitempty"`
}

// Parked is a request that waits for a lock.
type Parked struct {
	Chain   virtio.Chain `json:"chain"`
	Request []byte       `json:"request"`
}

// State returns the state of a device whose transport is paused.
func (d *Device) State() State { return State{Parked: cloneParked(d.parked)} }

// Restore is New for a device that continues from a saved state. It replays the parked requests
// when its transport resumes.
func Restore(state State, tag string, server Server) (*Device, error) {
	if len(state.Parked) > virtio.MaxQueueSize {
		return nil, fmt.Errorf("file system device has %d saved requests, more than its queue holds", len(state.Parked))
	}
	d := New(tag, server)
	d.parked = cloneParked(state.Parked)
	return d, nil
}

// cloneParked copies the segments too, since writing to a chain uses them up in place.
func cloneParked(parked []Parked) []Parked {
	var clones []Parked
	for _, p := range parked {
		chain := virtio.Chain{Head: p.Chain.Head, Out: slices.Clone(p.Chain.Out)}
		clones = append(clones, Parked{Chain: chain, Request: p.Request})
	}
	return clones
}
