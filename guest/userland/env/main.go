// Env runs a command in a changed environment, or prints the environment.
// u-root has none, and scripts that start with #!/usr/bin/env need one.
//
//	env [-i] [-u NAME]... [NAME=VALUE]... [COMMAND [ARG]...]
package main

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

func main() {
	empty := flag.Bool("i", false, "start with an empty environment")
	flag.Func("u", "remove `NAME` from the environment", os.Unsetenv)
	flag.Parse()
	search := os.Getenv("PATH")
	if *empty {
		os.Clearenv()
	}
	args := flag.Args()
	for ; len(args) > 0 && strings.Contains(args[0], "="); args = args[1:] {
		name, value, _ := strings.Cut(args[0], "=")
		if err := os.Setenv(name, value); err != nil {
			fail(125, err)
		}
	}
	environment := os.Environ()
	if len(args) == 0 {
		for _, pair := range environment {
			fmt.Println(pair)
		}
		return
	}
	if os.Getenv("PATH") == "" {
		if err := os.Setenv("PATH", search); err != nil {
			fail(125, err)
		}
	}
	program, err := exec.LookPath(args[0])
	if err == nil {
		err = syscall.Exec(program, args, environment)
	}
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		fail(127, err)
	}
	fail(126, err)
}

func fail(status int, err error) {
	fmt.Fprintln(os.Stderr, "env:", err)
	os.Exit(status)
}
