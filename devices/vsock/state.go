package vsock

// State is a device's saved state. Connections are no part of it.
type State struct {
	// NextPort keeps new connections apart from the old ones that the guest has yet to close.
	NextPort uint32 `json:"next_port,omitempty"`
	// EventBuffers is how many buffers the driver keeps in the event queue.
	EventBuffers int `json:"event_buffers,omitempty"`
}

// State returns the device's state.
func (d *Device) State() State {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.state
}

// Restore is New for a device that continues from a saved state.
// It begins by telling the guest that its connections are gone.
func Restore(state State, accept Acceptor) *Device {
	d := New(accept)
	d.state, d.reset = state, resetDue
	return d
}
