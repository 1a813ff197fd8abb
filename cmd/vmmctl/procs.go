package main

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/sandbox"
)

func (a *app) procsCommand() *cobra.Command {
	return a.command(&cobra.Command{
		Use:     "procs NAME",
		Short:   "List the commands that were started in a sandbox",
		Example: "  vmmctl procs box",
		RunE: a.withSandbox(func(ctx context.Context, s *sandbox.Sandbox, _ []string) error {
			procs, err := s.Processes(ctx)
			if err != nil {
				return err
			}
			t := table{{"PROC", "PID", "STATE", "STARTED", "COMMAND"}}
			for _, p := range procs {
				state := "running"
				if !p.Running {
					state = fmt.Sprint("exited ", p.Exit.Code)
				}
				t.add(p.ID, p.PID, state, ago(p.Started), fmt.Sprintf("%.60s", strings.Join(strings.Fields(strings.Join(p.Args, " ")), " ")))
			}
			return a.report(list(procs), t.String())
		}),
	})
}

func (a *app) killCommand() *cobra.Command {
	var name string
	var signal syscall.Signal
	cmd := a.command(&cobra.Command{
		Use:     "kill NAME PROC",
		Short:   "Send a signal to a command's process group",
		Example: `  vmmctl kill box "$id"` + "\n" + `  vmmctl kill -s KILL box "$id"`,
		PreRunE: func(*cobra.Command, []string) (err error) {
			signal, err = parseSignal(name)
			return err
		},
		RunE: a.withSandbox(func(ctx context.Context, s *sandbox.Sandbox, args []string) error {
			return s.Signal(ctx, args[0], signal)
		}),
	})
	cmd.Flags().StringVarP(&name, "signal", "s", "TERM", "the `SIGNAL`, by name or number")
	return cmd
}

func parseSignal(name string) (syscall.Signal, error) {
	const lastSignal = 64
	if n, err := strconv.Atoi(name); err == nil && n > 0 && n <= lastSignal {
		return syscall.Signal(n), nil
	}
	if signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG")); signal != 0 {
		return signal, nil
	}
	return 0, fmt.Errorf("%q is not a signal", name)
}
