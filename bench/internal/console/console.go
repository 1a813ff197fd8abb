// Package console holds what the Linux guest of a peer prints on its serial port.
package console

// The lines for "init has started" and "the command has succeeded". Each byte is an exit, so they are short.
const (
	Up   = "=up"
	Done = "=ok"
)
