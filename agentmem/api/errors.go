package api

import "fmt"

// Code classifies a failure. Test for one with errors.Is.
type Code string

// The codes, as they appear in an HTTP error.
const (
	ErrInvalid     Code = "invalid"
	ErrTooLarge    Code = "too_large"
	ErrNotFound    Code = "not_found"
	ErrDenied      Code = "denied"
	ErrConflict    Code = "conflict"
	ErrRevoked     Code = "revoked"
	ErrLimit       Code = "limit"
	ErrUnavailable Code = "unavailable"
	ErrCorrupt     Code = "corrupt"
	ErrInternal    Code = "internal"
)

func (c Code) Error() string { return string(c) }

// Errorf returns an Error with this code.
func (c Code) Errorf(format string, args ...any) error {
	return &Error{Code: c, Message: fmt.Sprintf(format, args...)}
}

// Error is a failure that reads the same in process and across a socket.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"error"`
}

func (e *Error) Error() string { return e.Message }
func (e *Error) Unwrap() error { return e.Code }
