// Command bench measures agentmem. See docs/agentmem-benchmarks.md.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/agentmem"
	"github.com/torpor/torpor/agentmem/api"
)

var (
	program  = flag.String("program", "agentmem", "the agentmem to measure")
	locomo   = flag.String("locomo", "", "a LoCoMo file, for the recall evaluation")
	model    = flag.String("model", "", "the embedding model's folder or name, if not the default")
	memories = flag.Int("memories", 100_000, "the size of the store to time, or 0")
	keep     = flag.String("keep", "", "a folder in which to keep the stores, and reuse them")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	if err := run(context.Background()); err != nil {
		log.Fatal("bench: ", err)
	}
}

func run(ctx context.Context) (err error) {
	dir := *keep
	if dir == "" {
		if dir, err = os.MkdirTemp("", "agentmem-bench"); err != nil {
			return err
		}
		defer os.RemoveAll(dir)
	}
	// Installed once, and from that folder into each store.
	if _, err := agentmem.InstallModel(ctx, agentmem.Config{Dir: dir}, *model); err != nil {
		return err
	}
	*model = filepath.Join(dir, "model")
	if *locomo != "" {
		if err := evaluate(ctx, dir); err != nil {
			return fmt.Errorf("LoCoMo: %w", err)
		}
	}
	if *memories > 0 {
		return measure(ctx, filepath.Join(dir, "scale"))
	}
	return nil
}

func importAll(ctx context.Context, c *agentmem.Client, records []api.Record) error {
	var lines bytes.Buffer
	for _, r := range records {
		if err := json.NewEncoder(&lines).Encode(r); err != nil {
			return err
		}
	}
	_, err := c.Import(ctx, &lines)
	return err
}
