// Lifecycle takes a sandbox through create, exec, snapshot and restore. Copy it
// into a module of your own: all that it needs beside is an installed Torpor.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/torpor/torpor/sandbox"
)

func main() {
	ctx := context.Background()
	// With no Prefix, the installation is that of the vmmctl on PATH.
	home := must(sandbox.Open(sandbox.Config{Progress: func(step string) { log.Print(step) }}))

	first := must(home.Create(ctx, sandbox.Options{}))
	must(first.Output(ctx, "sh", "-c", "echo still here >/note"))
	saved := must(first.Snapshot(ctx, ""))
	check(first.Remove(ctx, true))

	second := must(home.Restore(ctx, string(saved.ID), sandbox.Options{}))
	fmt.Printf("awake after %v: %s", second.Woke().Ready, must(second.Output(ctx, "cat", "/note")))
	check(second.Remove(ctx, true))
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
