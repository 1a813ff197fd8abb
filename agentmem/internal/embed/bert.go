package embed

import (
	"fmt"
	"math"
)

// maxTokens is where Sentence Transformers cuts the input of its small models.
const maxTokens = 256

type linear struct {
	weight matrix // one row for each output
	bias   []float32
}

type layerNorm struct{ scale, shift []float32 }

type layer struct {
	query, key, value, mix, up, down linear
	mixNorm, downNorm                layerNorm
}

type bert struct {
	config
	tok                            *tokenizer
	first, last                    int // the ids of [CLS] and [SEP]
	words, positions, firstSegment []float32
	norm                           layerNorm
	layers                         []layer
	scratch                        []float32
}

func newBERT(cfg config, tok *tokenizer, w *weights) (func(string) []float32, error) {
	h := cfg.Hidden
	if cfg.Activation != "gelu" || cfg.Heads <= 0 || cfg.Heads > h || h%(lanes*cfg.Heads) != 0 || cfg.Intermediate%lanes != 0 || cfg.Positions < 3 {
		return nil, fmt.Errorf("this variant of BERT does not run here: %+v", cfg)
	}
	dense := func(name string, out, in int) linear {
		return linear{matrix{w.get(name+".weight", out, in), out, in, in}, w.get(name+".bias", out)}
	}
	norm := func(name string) layerNorm {
		return layerNorm{w.get(name+".LayerNorm.weight", h), w.get(name+".LayerNorm.bias", h)}
	}
	b := &bert{
		config: cfg, tok: tok, first: tok.vocab["[CLS]"], last: tok.vocab["[SEP]"], norm: norm("embeddings"),
		words:        w.get("embeddings.word_embeddings.weight", tok.size, h),
		positions:    w.get("embeddings.position_embeddings.weight", cfg.Positions, h),
		firstSegment: w.get("embeddings.token_type_embeddings.weight", 2, h),
	}
	for i := 0; i < cfg.Layers && w.err == nil; i++ {
		p := fmt.Sprintf("encoder.layer.%d.", i)
		b.layers = append(b.layers, layer{
			query: dense(p+"attention.self.query", h, h), key: dense(p+"attention.self.key", h, h),
			value: dense(p+"attention.self.value", h, h),
			mix:   dense(p+"attention.output.dense", h, h), mixNorm: norm(p + "attention.output"),
			up:   dense(p+"intermediate.dense", cfg.Intermediate, h),
			down: dense(p+"output.dense", h, cfg.Intermediate), downNorm: norm(p + "output"),
		})
	}
	return b.embed, w.err
}

// activations are one text's intermediate results. Rows beyond its tokens pad
// them to whole blocks of the kernel, and never reach a real row.
type activations struct {
	tokens                    int
	x, y, q, k, v, wide       matrix
	attention, valuesByColumn matrix
}

func (b *bert) allocate(tokens int) *activations {
	a := &activations{tokens: tokens}
	rows, keys := roundUp(tokens, blockRows), roundUp(tokens, lanes)
	room := max(rows, keys)
	shapes := map[*matrix][2]int{
		&a.x: {rows, b.Hidden}, &a.y: {rows, b.Hidden}, &a.q: {rows, b.Hidden}, &a.k: {rows, b.Hidden}, &a.v: {rows, b.Hidden},
		&a.wide: {rows, b.Intermediate}, &a.attention: {rows, keys}, &a.valuesByColumn: {b.Hidden / b.Heads, keys},
	}
	total := 0
	for _, s := range shapes {
		total += max(room, s[0]) * s[1]
	}
	if len(b.scratch) < total {
		b.scratch = make([]float32, total)
	}
	free := b.scratch[:total]
	clear(free)
	for m, s := range shapes {
		n := max(room, s[0]) * s[1]
		*m, free = matrix{free[:n], s[0], s[1], s[1]}, free[n:]
	}
	return a
}

// embed returns the sum of the last layer's outputs, which points where their mean does.
func (b *bert) embed(text string) []float32 {
	ids := append([]int{b.first}, b.tok.encode(text, min(maxTokens, b.Positions)-2)...)
	ids = append(ids, b.last)
	a := b.allocate(len(ids))
	for i, id := range ids {
		row := a.x.row(i)
		copy(row, b.words[id*b.Hidden:])
		add(row, b.positions[i*b.Hidden:])
		add(row, b.firstSegment)
		b.norm.apply(row, b.Epsilon)
	}
	for i := range b.layers {
		l := &b.layers[i]
		l.query.apply(a.q, a.x)
		l.key.apply(a.k, a.x)
		l.value.apply(a.v, a.x)
		b.attend(a)
		l.mix.apply(a.y, a.q)
		b.residual(a, l.mixNorm)
		l.up.apply(a.wide, a.x)
		gelu(a.wide.data[:a.tokens*b.Intermediate])
		l.down.apply(a.y, a.wide)
		b.residual(a, l.downNorm)
	}
	sum := make([]float32, b.Hidden)
	for i := range ids {
		add(sum, a.x.row(i))
	}
	return sum
}

// attend replaces each head's queries with the values that they attend to.
func (b *bert) attend(a *activations) {
	width, keys := b.Hidden/b.Heads, a.attention.cols
	scale := float32(1 / math.Sqrt(float64(width)))
	for at := 0; at < b.Hidden; at += width {
		q := matrix{a.q.data[at:], a.q.rows, width, b.Hidden}
		multiply(a.attention, q, matrix{a.k.data[at:], keys, width, b.Hidden})
		for i := range a.tokens {
			softmax(a.attention.row(i)[:a.tokens], scale)
			for j, x := range a.v.row(i)[at:][:width] {
				a.valuesByColumn.data[j*keys+i] = x
			}
		}
		// The padding columns of valuesByColumn stay zero, which cancels those of attention.
		multiply(q, a.attention, a.valuesByColumn)
	}
}

func (b *bert) residual(a *activations, n layerNorm) {
	for i := range a.tokens {
		add(a.x.row(i), a.y.row(i))
		n.apply(a.x.row(i), b.Epsilon)
	}
}

func (l *linear) apply(out, in matrix) {
	multiply(out, in, l.weight)
	for i := range out.rows {
		add(out.row(i), l.bias)
	}
}

func (n layerNorm) apply(row []float32, epsilon float64) {
	var sum, square float64
	for _, x := range row {
		sum += float64(x)
		square += float64(x) * float64(x)
	}
	mean := sum / float64(len(row))
	scale := 1 / math.Sqrt(square/float64(len(row))-mean*mean+epsilon)
	for i, x := range row {
		row[i] = float32((float64(x)-mean)*scale)*n.scale[i] + n.shift[i]
	}
}
