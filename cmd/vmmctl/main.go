// Vmmctl runs Linux sandboxes that can be frozen and woken in milliseconds. It
// reads flags and prints results; package sandbox does the work. See docs/cli.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/base/quiet"
	"github.com/torpor/torpor/internal/base/usage"
	"github.com/torpor/torpor/sandbox"
)

// Exit statuses. Commands that pass on a guest command's status use the last
// three, as a shell does, to keep their own failures apart from it.
const (
	exitFailed        = 1
	exitUsage         = 2
	exitExecFailed    = 125
	exitNotExecutable = 126
	exitNotFound      = 127
	exitSignalBase    = 128
)

func main() {
	quiet.SpareLoneCPU()
	quiet.CollectLate()
	a := &app{signals: catchSignals()}
	os.Exit(a.run(os.Args[1:]))
}

// commands lists every command, in the groups and the order of the help.
func (a *app) commands() []group {
	return []group{
		{"Sandboxes:", []*cobra.Command{
			a.runCommand(), a.psCommand(), a.inspectCommand(), a.updateCommand(), a.logsCommand(), a.connectionsCommand(), a.traceCommand(), a.rmCommand(),
		}},
		{"Inside a sandbox:", []*cobra.Command{
			a.execCommand(), a.procsCommand(), a.attachCommand(), a.killCommand(), a.cpCommand(),
		}},
		{"Sleeping, waking and branching:", []*cobra.Command{
			a.snapshotCommand(), a.restoreCommand(), a.addSuspendTo(a.suspendCommand()), a.resumeCommand(), a.forkCommand(), a.rollbackCommand(), a.diffCommand(),
		}},
		{"The store:", []*cobra.Command{
			a.snapshotsCommand(), a.verifyCommand(), a.gcCommand(), a.duCommand(), a.exportCommand(), a.importCommand(),
		}},
		{"Many hosts:", []*cobra.Command{
			a.pushCommand(), a.pullCommand(), a.superviseCommand(), a.remoteCommand(),
		}},
		{"This host:", []*cobra.Command{
			a.doctorCommand(), a.serveCommand(), a.mcpCommand(), a.templateCommand(), a.versionCommand(),
		}},
	}
}

type group struct {
	title    string
	commands []*cobra.Command
}

func (a *app) root() *cobra.Command {
	cobra.EnableCommandSorting = false
	root := &cobra.Command{
		Use:   "vmmctl",
		Short: "Run Linux sandboxes that can be frozen and woken in milliseconds",
		Example: `  vmmctl run -d --name box
  vmmctl exec box -- uname -a
  vmmctl snapshot box --tag before
  vmmctl rollback box before`,
	}
	flags := root.PersistentFlags()
	flags.StringVar(&a.config.Home, "home", "", "the `DIR` of templates, sandboxes and snapshots (default $VMMCTL_HOME, or ~/.local/share/torpor)")
	flags.StringVar(&a.config.Kernel, "kernel", "", "the bzImage or vmlinux `FILE` for new templates (default $VMMCTL_KERNEL, or one that is found)")
	flags.BoolVar(&a.json, "json", false, "print the result as JSON")
	for _, g := range a.commands() {
		root.AddGroup(&cobra.Group{ID: g.title, Title: g.title})
		for _, cmd := range g.commands {
			cmd.GroupID = g.title
			root.AddCommand(cmd)
		}
	}
	return root
}

// run returns the exit status.
func (a *app) run(args []string) int {
	ctx := a.signals.context()
	cmd, err := usage.Execute(ctx, a.root(), args)
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if errors.Is(err, syscall.EPIPE) && stdoutClosed() {
		return exitSignalBase + int(syscall.SIGPIPE)
	}
	if cause, ok := errors.AsType[interrupted](context.Cause(ctx)); ok {
		fmt.Fprintln(os.Stderr, "vmmctl:", cause)
		return exitSignalBase + int(cause)
	}

	fmt.Fprintln(os.Stderr, "vmmctl:", strings.TrimSpace(err.Error()))
	_, misused := errors.AsType[usageError](err)
	if misused = misused || !a.started; misused {
		fmt.Fprintf(os.Stderr, "Usage: %s\nSee '%s --help'.\n", cmd.UseLine(), cmd.CommandPath())
	}
	return statusOf(err, misused, cmd.Annotations[passesStatus] != "")
}

// passesStatus annotates the commands that exit as a guest's command did.
const passesStatus = "passes-status"

func statusOf(err error, misused, passes bool) int {
	switch {
	case passes && errors.Is(err, sandbox.ErrCommandNotFound):
		return exitNotFound
	case passes && errors.Is(err, sandbox.ErrNotExecutable):
		return exitNotExecutable
	case passes:
		return exitExecFailed
	case misused:
		return exitUsage
	}
	return exitFailed
}

// An exitStatus is an error that sets vmmctl's exit status, and prints no message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

// A usageError is a command line that makes no sense.
type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }
