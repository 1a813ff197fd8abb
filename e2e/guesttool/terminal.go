package main

import (
	"fmt"
	"os"
	"os/signal"

	"golang.org/x/sys/unix"
)

func init() { commands["watch-size"] = watchSize }

// watchSize prints the terminal's size, and again at each change.
func watchSize([]string) error {
	changed := make(chan os.Signal, 1)
	signal.Notify(changed, unix.SIGWINCH)
	for ; ; <-changed {
		size, err := unix.IoctlGetWinsize(unix.Stdout, unix.TIOCGWINSZ)
		if err != nil {
			return err
		}
		fmt.Println(size.Row, size.Col)
	}
}
