package engine

import (
	"math"
	"math/bits"
	"sync"

	"github.com/torpor/torpor/agentmem/internal/ledger"
)

// shortlist is how many records per candidate are compared by their stored vectors.
const shortlist = 3

// quantize keeps a vector's direction in one byte per dimension.
func quantize(v []float32) []byte {
	var peak float32
	for _, x := range v {
		peak = max(peak, x, -x)
	}
	q := make([]byte, len(v))
	for i, x := range v {
		q[i] = byte(int8(math.Round(float64(127 * x / max(peak, 1e-20)))))
	}
	return q
}

// cosine compares a unit vector with a quantized one.
func cosine(unit []float32, q []byte) float64 {
	var dot, square float32
	for i, b := range q {
		x := float32(int8(b))
		dot += unit[i] * x
		square += x * x
	}
	return float64(dot) / math.Sqrt(float64(max(square, 1)))
}

func appendSigns(signs []uint64, q []byte) []uint64 {
	for i, b := range q {
		if i%64 == 0 {
			signs = append(signs, 0)
		}
		signs[len(signs)-1] |= uint64(b>>7) << (i % 64)
	}
	return signs
}

// signCache holds one bit per dimension of every vector: 48 bytes a memory with
// the default model. A scan of it picks the few vectors worth reading from disk.
type signCache struct {
	mu      sync.Mutex
	model   string                      // guarded by mu
	shelves map[ledger.Shelf]*signShelf // guarded by mu
}

type signShelf struct {
	cursor    int64
	seqs      []int64 // 0 where the record has gone
	signs     []uint64
	distances []uint16 // scratch
}

// nearest returns the similarity of the n records closest to the query, and a
// floor below which similarity means nothing.
func (c *signCache) nearest(tx ledger.Tx, shelf ledger.Shelf, s search, n int) (near scores, floor float64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.model != s.embedding.Model {
		c.model, c.shelves = s.embedding.Model, map[ledger.Shelf]*signShelf{}
	}
	if c.shelves[shelf] == nil {
		c.shelves[shelf] = new(signShelf)
	}
	held, unit := c.shelves[shelf], s.embedding.Vector
	// A transaction that began before another's load must not mistake the newer
	// records for erased ones.
	current := tx.LastVector() >= held.cursor
	for seq, q := range tx.Vectors(shelf, &held.cursor) {
		if len(q) == len(unit) {
			held.seqs, held.signs = append(held.seqs, seq), appendSigns(held.signs, q)
		}
	}
	var passing func(int64) bool
	if s.filter != (ledger.Filter{}) {
		passing = tx.Passing(shelf, s.filter)
	}

	similar, query := scores{}, appendSigns(nil, quantize(unit))
	for again := true; again; {
		again = false
		for _, i := range held.closest(query, shortlist*n, passing) {
			if _, done := similar[held.seqs[i]]; done {
				continue
			}
			if q := tx.Vector(shelf, held.seqs[i]); len(q) == len(unit) {
				similar[held.seqs[i]] = cosine(unit, q)
			} else if current && tx.Err() == nil {
				held.seqs[i], again = 0, true
			}
		}
	}
	near = scores{}
	order := similar.best(n + 1)
	if len(order) > n {
		order, floor = order[:n], max(0, similar[order[n]]-1e-6)
	}
	for _, seq := range order {
		near[seq] = similar[seq]
	}
	return near, floor
}

// closest returns the positions of the n vectors that differ from the query in
// the fewest signs, by a counting sort.
func (s *signShelf) closest(query []uint64, n int, passing func(int64) bool) []int {
	const excluded = math.MaxUint16
	width := len(query)
	counts := make([]int, 64*width+1)
	s.distances = s.distances[:0]
	for i, seq := range s.seqs {
		d := excluded
		if seq != 0 && (passing == nil || passing(seq)) {
			d = 0
			for j, word := range s.signs[i*width:][:width] {
				d += bits.OnesCount64(word ^ query[j])
			}
			counts[d]++
		}
		s.distances = append(s.distances, uint16(d))
	}
	edge, room := 0, n
	for ; edge < len(counts)-1 && counts[edge] < room; edge++ {
		room -= counts[edge]
	}
	var picked []int
	for i := len(s.distances) - 1; i >= 0; i-- {
		if d := int(s.distances[i]); d < edge {
			picked = append(picked, i)
		} else if d == edge && room > 0 {
			picked = append(picked, i)
			room--
		}
	}
	return picked
}
