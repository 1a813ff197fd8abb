// Torpor-keeper is the long-lived side of Torpor. It is started by the library and by vmmctl, not by hand.
//
//	torpor-keeper keep HOME    holds a home's connections and published ports
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/torpor/torpor/internal/keeper"
	"github.com/torpor/torpor/internal/keeper/keeperctl"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/sandbox"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "torpor-keeper:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) == 2 && args[0] == "keep" {
		return keep(ctx, args[1])
	}
	return errors.New("this program is started by vmmctl")
}

func keep(ctx context.Context, dir string) error {
	socket := os.NewFile(keeperctl.ListenerFD, "listener")
	inherited, err := net.FileListener(socket)
	socket.Close()
	listener, ok := inherited.(*net.UnixListener)
	if !ok {
		return errors.Join(errors.New("no socket was inherited"), err)
	}
	program, err := os.Executable()
	if err != nil {
		return err
	}
	// Sandboxes are woken with the installation that this program is part of.
	home, err := sandbox.Open(sandbox.Config{Home: dir, Prefix: filepath.Join(program, "..", "..", ".."), Remote: keeper.RemoteConfig})
	if err != nil {
		return err
	}
	return keeper.Run(ctx, keeper.Config{Home: home, Listener: listener, Host: network.System{}, Log: keeper.NewLog(os.Stderr)})
}
