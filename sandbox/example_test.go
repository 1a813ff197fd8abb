package sandbox_test

import (
	"context"
	"fmt"
	"log"

	"github.com/torpor/torpor/sandbox"
)

// The whole life of a sandbox. It needs an installed Torpor, and a host that can run Linux guests.
func Example() {
	ctx := context.Background()
	home := must(sandbox.Open(sandbox.Config{}))

	first := must(home.Create(ctx, sandbox.Options{}))
	must(first.Output(ctx, "sh", "-c", "echo only in RAM >/run/note"))
	saved := must(first.Snapshot(ctx, ""))
	must(0, first.Remove(ctx, true))

	second := must(home.Restore(ctx, string(saved.ID), sandbox.Options{}))
	defer second.Remove(ctx, true)
	must(second.Suspend(ctx)) // now it costs only storage, and the next use wakes it
	fmt.Printf("%s", must(second.Output(ctx, "cat", "/run/note")))
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
