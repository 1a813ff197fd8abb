package embed

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// The files that make a model.
const (
	configFile    = "config.json"
	tokenizerFile = "tokenizer.json"
	weightsFile   = "model.safetensors"
)

type config struct {
	Type         string  `json:"model_type"`
	Activation   string  `json:"hidden_act"`
	Hidden       int     `json:"hidden_size"`
	Intermediate int     `json:"intermediate_size"`
	Heads        int     `json:"num_attention_heads"`
	Layers       int     `json:"num_hidden_layers"`
	Positions    int     `json:"max_position_embeddings"`
	Epsilon      float64 `json:"layer_norm_eps"`
}

// A model is not safe for concurrent use.
type model struct {
	weights *weights
	embed   func(text string) []float32
}

func readJSON(path string, v any) error {
	b, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(b, v); err != nil {
		return fmt.Errorf("%s: %w", filepath.Base(path), err)
	}
	return nil
}

func loadModel(dir string) (*model, error) {
	var cfg config
	if err := readJSON(filepath.Join(dir, configFile), &cfg); err != nil {
		return nil, err
	}
	tok, err := loadTokenizer(filepath.Join(dir, tokenizerFile))
	if err != nil {
		return nil, err
	}
	m := new(model)
	if m.weights, err = mapWeights(filepath.Join(dir, weightsFile)); err != nil {
		return nil, err
	}
	switch _, static := m.weights.tensors["embeddings"]; {
	case static:
		m.embed, err = newStatic(tok, m.weights)
	case cfg.Type == "bert":
		m.embed, err = newBERT(cfg, tok, m.weights)
	default:
		err = fmt.Errorf("the model is of type %q; only BERT and Model2Vec models run here", cfg.Type)
	}
	if err != nil {
		m.close()
		return nil, err
	}
	return m, nil
}

func (m *model) close() error {
	if m == nil {
		return nil
	}
	return m.weights.close()
}

// newStatic returns a Model2Vec model: the mean of one stored vector for each known token.
func newStatic(tok *tokenizer, w *weights) (func(string) []float32, error) {
	const maxTokens = 512
	shape := w.tensors["embeddings"].Shape
	if len(shape) != 2 || len(w.tensors) != 1 {
		return nil, fmt.Errorf("the static model is not one plain table of vectors")
	}
	width := shape[1]
	table := w.get("embeddings", tok.size, width)
	return func(text string) []float32 {
		sum := make([]float32, width)
		for _, id := range slices.DeleteFunc(tok.encode(text, maxTokens), func(id int) bool { return id == tok.unknown }) {
			add(sum, table[id*width:])
		}
		return sum
	}, w.err
}
