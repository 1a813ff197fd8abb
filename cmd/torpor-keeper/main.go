// Torpor-keeper is the long-lived side of Torpor. It is started by the library and by vmmctl, not by hand.
//
//	torpor-keeper keep HOME    holds a home's connections and published ports
//	torpor-keeper serve JSON   is `vmmctl serve`
//	torpor-keeper netstack     is the keeper's confined child, which parses the guests' frames
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/net/http/httpproxy"

	"github.com/torpor/torpor/internal/base/fsutil"
	"github.com/torpor/torpor/internal/base/quiet"
	"github.com/torpor/torpor/internal/keeper"
	"github.com/torpor/torpor/internal/keeper/network"
	"github.com/torpor/torpor/internal/keeper/network/netstack"
	"github.com/torpor/torpor/internal/serve"
	"github.com/torpor/torpor/internal/serve/serveconf"
	"github.com/torpor/torpor/sandbox"
	"github.com/torpor/torpor/sandbox/keeperctl"
)

// netstackCommand is the argument with which the keeper starts this program again.
const netstackCommand = "netstack"

func main() {
	quiet.SpareLoneCPU()
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "vmmctl:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) == 1 && args[0] == netstackCommand {
		return netstack.Main()
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if len(args) == 2 && args[0] == "keep" {
		return keep(ctx, args[1])
	}
	if len(args) == 2 && args[0] == "serve" {
		return runServer(ctx, args[1])
	}
	return errors.New("this program is started by vmmctl")
}

func keep(ctx context.Context, dir string) error {
	fsutil.CloseInherited(keeperctl.ListenerFD + 1)
	socket := os.NewFile(keeperctl.ListenerFD, "listener")
	inherited, err := net.FileListener(socket)
	socket.Close()
	listener, ok := inherited.(*net.UnixListener)
	if !ok {
		return errors.Join(errors.New("no socket was inherited"), err)
	}
	home, err := open(sandbox.Config{Home: dir, Remote: keeper.RemoteConfig})
	if err != nil {
		return err
	}
	// net/http quotes a server's stray bytes in the default log, and those may echo a secret.
	slog.SetDefault(slog.New(slog.DiscardHandler))
	log := keeper.NewLog(os.Stderr)
	stack := network.NewStack(log, netstackCommand)
	defer stack.Close()
	return keeper.Run(ctx, keeper.Config{
		Home: home, Listener: listener, Host: network.System{}, Stack: stack, Log: log,
		Proxy: httpproxy.FromEnvironment().ProxyFunc(),
	})
}

func runServer(ctx context.Context, options string) error {
	var opts serveconf.Options
	if err := json.Unmarshal([]byte(options), &opts); err != nil {
		return err
	}
	// The processes that the server starts have no use for the token.
	token := os.Getenv(serveconf.TokenEnv)
	if err := os.Unsetenv(serveconf.TokenEnv); err != nil {
		return err
	}
	log := slog.New(slog.NewTextHandler(os.Stderr, nil))
	home, err := open(sandbox.Config{Home: opts.Home, Kernel: opts.Kernel, Progress: func(step string) { log.Info(step) }})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(home.Dir(), 0o700); err != nil {
		return err
	}
	listener, err := serve.Listen(cmp.Or(opts.Listen, filepath.Join(home.Dir(), serveconf.SocketFile)))
	if err != nil {
		return err
	}
	program, err := os.Executable()
	if err != nil {
		return err
	}
	go keepDownloading(ctx, home)
	return serve.Serve(ctx, listener, serve.Config{Home: home, Keeper: program, Policy: opts.Policy, Token: token, Log: log, Bases: opts.Bases})
}

// keepDownloading hands the server's credentials to each new keeper, which logs any failure itself.
func keepDownloading(ctx context.Context, home *sandbox.Home) {
	for tick := time.Tick(5 * time.Second); ctx.Err() == nil; <-tick {
		_ = home.ResumeDownloads(ctx)
	}
}

// open opens a home whose sandboxes run with the installation that this program is part of.
func open(config sandbox.Config) (*sandbox.Home, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	config.Prefix = filepath.Join(program, "..", "..", "..")
	return sandbox.Open(config)
}
