package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/temporal"

	"github.com/torpor/torpor/sandbox"
	"github.com/torpor/torpor/snapshot/remote"
)

const (
	heartbeatInterval = 10 * time.Second
	// maxOutput keeps a result well under Temporal's limit for a payload.
	maxOutput = 64 << 10
)

// Host holds the activities. Each begins and ends with the sandbox on the remote, so the
// next can run anywhere, and a retry starts from the last state that was suspended there.
type Host struct {
	home   *sandbox.Home
	remote string
}

// Create makes a sandbox, and puts it on the remote.
func (h *Host) Create(ctx context.Context, name, template string) error {
	return h.attempt(ctx, name, func() error {
		s, err := h.home.Create(ctx, sandbox.Options{Name: name, Template: template})
		if err != nil {
			return err
		}
		// The name is this workflow's alone, so one that exists is from an earlier attempt.
		if _, err = s.SuspendTo(ctx, h.remote, nil); errors.Is(err, remote.ErrExists) {
			return nil
		}
		return err
	})
}

// Run wakes the sandbox here, runs a command, suspends it again, and returns the command's output.
func (h *Host) Run(ctx context.Context, name string, args []string) (string, error) {
	var output head
	err := h.attempt(ctx, name, func() error {
		// Temporal has given up on whoever holds the lease, so a retry takes it, and fences them off.
		retry := activity.GetInfo(ctx).Attempt > 1
		s, err := h.home.ResumeFrom(ctx, h.remote, sandbox.MoveOptions{Options: sandbox.Options{Name: name}, Force: retry})
		if err != nil {
			return err
		}
		exit, err := s.Exec(ctx, sandbox.Command{Args: args, Streams: sandbox.Streams{Stdout: &output, Stderr: &output}})
		if err == nil && exit.Code != 0 || errors.Is(err, sandbox.ErrCommandNotFound) || errors.Is(err, sandbox.ErrInvalid) {
			return temporal.NewNonRetryableApplicationError(fmt.Sprintf("%q failed (status %d): %s", args, exit.Code, output), "command", err)
		} else if err != nil {
			return err
		}
		_, err = s.SuspendTo(ctx, h.remote, nil)
		return err
	})
	return string(output), err
}

// Discard removes the sandbox from the remote.
func (h *Host) Discard(ctx context.Context, name string) error {
	return h.attempt(ctx, name, func() error {
		r, err := h.home.Remote(h.remote)
		if err != nil {
			return err
		}
		defer r.Close()
		if err := r.RemoveSandbox(ctx, name, true); !errors.Is(err, remote.ErrNotFound) {
			return err
		}
		return nil
	})
}

// attempt runs work with heartbeats, and with no copy of the sandbox on this host before or after it.
func (h *Host) attempt(ctx context.Context, name string, work func() error) error {
	done := make(chan struct{})
	defer close(done)
	go func() {
		for ticks := time.Tick(heartbeatInterval); ; activity.RecordHeartbeat(ctx) {
			select {
			case <-ticks:
			case <-done:
				return
			}
		}
	}()
	if err := h.removeCopy(ctx, name); err != nil {
		return err
	}
	if err := work(); err != nil {
		_ = h.removeCopy(ctx, name) // Temporal must see err as it is, to know whether to retry
		return err
	}
	return h.removeCopy(ctx, name)
}

func (h *Host) removeCopy(ctx context.Context, name string) error {
	if err := h.home.Remove(context.WithoutCancel(ctx), name, true); !errors.Is(err, sandbox.ErrNotFound) {
		return err
	}
	return nil
}

// head keeps the first maxOutput bytes that are written to it.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), maxOutput-len(*h))]...)
	return len(p), nil
}
