package embed_test

import (
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/agentmem/internal/embed"
	"github.com/torpor/torpor/agentmem/internal/modeltest"
	"github.com/torpor/torpor/agentmem/internal/openai"
)

// The reference vectors are from Hugging Face's tokenizers 0.23 and ONNX Runtime
// on Xenova/all-MiniLM-L6-v2: 256 tokens at most, mean pooling, unit length.
// Sentence Transformers 6.3 gives the same, to the five decimals that are kept.
func TestVectorsMatchTheReference(t *testing.T) {
	var cases []struct {
		Text   string
		Repeat int
		Vector []float64
	}
	file, err := os.ReadFile("testdata/reference.json")
	if err != nil || json.Unmarshal(file, &cases) != nil || len(cases) == 0 {
		t.Fatal("no reference vectors:", err)
	}
	source := embed.NewSource(filepath.Dir(modeltest.Folder(t)), openai.Endpoint{})
	defer source.Close()
	for _, c := range cases {
		_, vectors, err := source.Embed(t.Context(), []string{strings.Repeat(c.Text, c.Repeat)})
		if err != nil {
			t.Fatal(err)
		}
		for i, want := range c.Vector {
			if got := float64(vectors[0][i]); math.Abs(got-want) > 2e-5 {
				t.Errorf("%q: dimension %d is %f, want %f", c.Text, i, got, want)
				break
			}
		}
	}
}
