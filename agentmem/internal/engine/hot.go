package engine

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/torpor/torpor/agentmem/api"
	"github.com/torpor/torpor/agentmem/internal/ledger"
)

// useCounts gathers reads in memory, so that a read need not wait for the disk.
// A crash loses a few, which only nudges the hot tier.
type useCounts struct {
	mu     sync.Mutex
	counts map[int64]int // guarded by mu
}

// use promotes a record, unless an untrusted reader could thereby choose what is hot.
func (e *Engine) use(a *actor, r *ledger.Record) {
	if !r.Trusted() || r.IsCheckpoint() || !a.trusted() && e.on(trustedUses) {
		return
	}
	e.uses.mu.Lock()
	defer e.uses.mu.Unlock()
	if e.uses.counts == nil {
		e.uses.counts = map[int64]int{}
	}
	e.uses.counts[r.Seq]++
}

const (
	manyUses     = 256
	usesPatience = 2 * time.Second
)

// noteUses stores the counts if there are at least n. Neither a full disk nor
// another writer's long transaction may fail or hold up the read that calls it.
func (e *Engine) noteUses(ctx context.Context, n int) {
	e.uses.mu.Lock()
	due := len(e.uses.counts) >= n
	e.uses.mu.Unlock()
	if due {
		ctx, cancel := context.WithTimeout(ctx, usesPatience)
		defer cancel()
		_ = e.flushUses(ctx)
	}
}

func (e *Engine) flushUses(ctx context.Context) error {
	e.uses.mu.Lock()
	counts := e.uses.counts
	e.uses.counts = nil
	e.uses.mu.Unlock()
	if len(counts) == 0 {
		return nil
	}
	return e.ledger.Update(ctx, func(tx ledger.Tx) error {
		for seq, n := range counts {
			tx.Use(seq, n, time.Now())
		}
		return nil
	})
}

// cold is the heat below which a memory has decayed out of the hot tier.
const cold = 0.02

// heat halves with idle time: in 8 days for an episode of importance 0.1, in
// a month at 0.5 and in half a year at 1. Facts and workflows last four times as long.
func heat(h ledger.Heat, now time.Time) float64 {
	if h.Pinned {
		return 100 + h.Importance
	}
	halfLife, weight := 6*math.Pow(30, h.Importance), h.Importance
	if h.Kind != api.Episodic {
		halfLife, weight = 4*halfLife, 1.5*weight
	}
	idleDays := max(0, float64(now.Unix()-h.Touched)/(24*60*60))
	return weight * (1 + math.Log1p(float64(h.Uses))) * math.Exp2(-idleDays/halfLife)
}

// tokens estimates from above what common tokenizers make of text: one for
// every four bytes of a word and for every character outside ASCII.
func tokens(text string) int {
	n := 0
	for word := range strings.FieldsSeq(text) {
		ascii := 0
		for _, r := range word {
			if r < utf8.RuneSelf {
				ascii++
			} else {
				n++
			}
		}
		n += (ascii + 3) / 4
	}
	return max(n, (len(text)+3)/4)
}

func (e *Engine) hot(ctx context.Context, c Caller, b api.Budget) (api.Context, error) {
	out, budget := api.Context{IDs: []string{}}, cmp.Or(b.Tokens, 2000)
	if budget < 0 {
		return out, api.ErrInvalid.Errorf("the budget of %d tokens is negative", budget)
	}
	e.noteUses(ctx, 1)
	type candidate struct {
		seq  int64
		heat float64
	}
	var text strings.Builder
	err := e.ledger.View(ctx, e.as(c, func(tx ledger.Tx, a *actor) error {
		var warm []candidate
		now := time.Now()
		for h := range tx.Heats(ledger.Shelf{Principal: a.Principal, Trusted: true}) {
			if v := heat(h, now); v >= cold {
				warm = append(warm, candidate{h.Seq, v})
			}
		}
		slices.SortFunc(warm, func(a, b candidate) int { return cmp.Or(cmp.Compare(b.heat, a.heat), cmp.Compare(b.seq, a.seq)) })
		said, misses := map[string]bool{}, 0
		for _, w := range warm {
			r := tx.Record(w.seq)
			if r == nil || misses == 200 || text.Len() > pageBytes {
				break
			}
			// Indented, so that a memory's own lines cannot pose as further memories.
			line := "- " + strings.ReplaceAll(passage(&r.Memory), "\n", "\n  ") + "\n"
			if cost := tokens(line); out.Tokens+cost > budget {
				misses++
			} else if !said[line] {
				said[line] = true
				text.WriteString(line)
				out.Tokens, out.IDs = out.Tokens+cost, append(out.IDs, r.ID)
			}
		}
		return nil
	}))
	out.Text = text.String()
	return out, err
}
