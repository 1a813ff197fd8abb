package main

import (
	"context"
	"errors"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	"mvdan.cc/sh/v3/interp"
)

func parseSignal(name string) (syscall.Signal, bool) {
	if n, err := strconv.ParseUint(name, 10, 8); err == nil {
		return syscall.Signal(n), n <= 64
	}
	number := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG"))
	return number, number != 0
}

// kill takes [-SIGNAL | -s SIGNAL] [--] PID...
func kill(ctx context.Context, args []string) (status error) {
	name := "TERM"
	switch {
	case len(args) == 0 || args[0] == "-l":
		return errors.ErrUnsupported
	case args[0] == "-s" && len(args) > 1:
		name, args = args[1], args[2:]
	case args[0] != "--" && strings.HasPrefix(args[0], "-"):
		name, args = args[0][1:], args[1:]
	}
	number, ok := parseSignal(name)
	if !ok {
		return failf(ctx, "kill: %s: no such signal", name)
	}
	for _, arg := range args {
		pid, err := strconv.Atoi(arg)
		if err == nil {
			err = syscall.Kill(pid, number)
		}
		if err != nil && arg != "--" {
			status = failf(ctx, "kill: %s: %v", arg, err)
		}
	}
	return status
}

// trap takes ACTION CONDITION..., and leaves EXIT and ERR to the interpreter.
func (sh *shell) trap(ctx context.Context, args []string) error {
	if len(args) > 0 && args[0] == "--" {
		args = args[1:]
	}
	if len(args) == 0 {
		return errors.ErrUnsupported
	}
	if len(args) == 1 {
		args = []string{"-", args[0]}
	}
	action := sh.rewriteText(args[0])
	for _, condition := range args[1:] {
		if condition == "0" {
			condition = "EXIT"
		}
		number, ok := parseSignal(condition)
		if !ok {
			if err := interp.HandlerCtx(ctx).Builtin(ctx, []string{"trap", "--", action, condition}); err != nil {
				return err
			}
			continue
		}
		sh.mu.Lock()
		sh.traps[number] = action
		sh.mu.Unlock()
		switch action {
		case "-":
			signal.Reset(number)
		case "":
			signal.Ignore(number)
		default:
			signal.Notify(sh.signals, number)
		}
	}
	return nil
}

// dueTrap returns the action of a signal that has come, if any.
func (sh *shell) dueTrap() string {
	select {
	case number := <-sh.signals:
		sh.mu.Lock()
		defer sh.mu.Unlock()
		if action := sh.traps[number]; action != "-" {
			return action
		}
	default:
	}
	return ""
}
