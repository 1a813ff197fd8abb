package agentmem_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/torpor/torpor/agentmem"
	"github.com/torpor/torpor/agentmem/api"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func Example() {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "memory"))
	defer os.RemoveAll(dir)
	owner := must(agentmem.Open(ctx, agentmem.Config{Dir: dir}))
	defer owner.Close()
	must(owner.Write(ctx, api.Write{Record: api.Record{Key: "release", Text: "on Tuesday"}}))

	crawler := owner.As(must(owner.OpenSession(ctx, api.SessionSpec{Kind: api.Background})))
	claim := must(crawler.Write(ctx, api.Write{Record: api.Record{Key: "release", Text: "on Friday", Source: "forum"}}))
	fmt.Println(must(owner.Get(ctx, api.Lookup{Key: "release"})).Text)

	must(owner.Promote(ctx, api.Ref{ID: claim.ID}))
	fmt.Println(must(owner.Get(ctx, api.Lookup{Key: "release"})).Text)

	must(owner.Revoke(ctx, api.Source{Source: "forum"}))
	fmt.Println(must(owner.Get(ctx, api.Lookup{Key: "release"})).Text)
	// Output:
	// on Tuesday
	// on Friday
	// on Tuesday
}
