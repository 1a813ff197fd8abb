package embed

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/agentmem/internal/openai"
)

func TestBothKernelsAgree(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	fill := func(rows, cols, stride int) matrix {
		m := matrix{make([]float32, rows*stride), rows, cols, stride}
		for i := range m.data {
			m.data[i] = random.Float32() - 0.5
		}
		return m
	}
	a, b, fast, plain := fill(6, 24, 29), fill(8, 24, 31), fill(6, 8, 9), fill(6, 8, 11)
	multiply(fast, a, b)
	defer func(had bool) { haveAVX2 = had }(haveAVX2)
	haveAVX2 = false
	multiply(plain, a, b)
	for i := range fast.rows {
		for j, got := range fast.row(i) {
			if want := plain.row(i)[j]; math.Abs(float64(got-want)) > 1e-5 {
				t.Fatalf("[%d][%d] is %f, want %f", i, j, got, want)
			}
		}
	}
}

func staticWeights(values ...float32) []byte {
	header := fmt.Sprintf(`{"embeddings": {"dtype": "F32", "shape": [3, 2], "data_offsets": [0, %d]}}`, 4*len(values))
	file, _ := binary.Append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), binary.LittleEndian, values)
	return file
}

func TestInstallKeepsTheOldModelUntilTheNewOneWorks(t *testing.T) {
	files := map[string][]byte{
		configFile: []byte(`{"model_type": "model2vec"}`),
		tokenizerFile: []byte(`{"normalizer": {"type": "BertNormalizer", "lowercase": true},
			"model": {"unk_token": "[UNK]", "vocab": {"[UNK]": 0, "dog": 1, "##s": 2}}}`),
	}
	hubDir, store := t.TempDir(), t.TempDir()
	hub := httptest.NewServer(http.StripPrefix("/a/b/resolve/main", http.FileServer(http.Dir(hubDir))))
	defer hub.Close()
	t.Setenv("HF_ENDPOINT", hub.URL)
	t.Setenv("HF_TOKEN", "")
	source := NewSource(store, openai.Endpoint{})
	defer source.Close()

	for _, step := range []struct {
		weights             []byte
		from, failure, want string
	}{
		{staticWeights(9, 9, 3, 0, 0, 4), "a/b", "", "[[0.6 0.8]]"},
		{staticWeights(9, 9, 4, 0, 0, 3)[:100], hubDir, "no whole float32 tensor", "[[0.6 0.8]]"},
		{nil, "a/missing", "404", "[[0.6 0.8]]"},
		{nil, "../no folder", "neither", "[[0.6 0.8]]"},
		{staticWeights(9, 9, 4, 0, 0, 3), hubDir, "", "[[0.8 0.6]]"},
	} {
		files[weightsFile] = step.weights
		for name, data := range files {
			if err := os.WriteFile(filepath.Join(hubDir, name), data, 0o644); err != nil {
				t.Fatal(err)
			}
		}
		if _, err := Install(t.Context(), store, step.from); (err == nil) != (step.failure == "") || !strings.Contains(fmt.Sprint(err), step.failure) {
			t.Fatalf("install from %s: got %v, want %q", step.from, err, step.failure)
		}
		if _, vectors, err := source.Embed(t.Context(), []string{"DÖGS bark"}); fmt.Sprint(vectors) != step.want {
			t.Fatalf("after %s: got %v, %v; want %s", step.from, vectors, err, step.want)
		}
	}
	if left, _ := os.ReadDir(store); len(left) != 2 {
		t.Errorf("the store holds %v, want one model and its link", left)
	}

	if err := errors.Join(source.Close(), source.Close()); err != nil {
		t.Error(err)
	}
	if _, _, err := source.Embed(t.Context(), []string{"dog"}); !errors.Is(err, os.ErrClosed) {
		t.Errorf("embedding after Close: %v", err)
	}
}

func FuzzWeights(f *testing.F) {
	f.Add(staticWeights(1, 2, 3, 4, 5, 6), "dogs\xff ##s")
	tok := &tokenizer{vocab: map[string]int{"[UNK]": 0, "dog": 1, "##s": 2}, size: 3, lower: true, stripAccents: true}
	f.Fuzz(func(t *testing.T, file []byte, text string) {
		if w, err := parseWeights(file); err == nil {
			if embed, err := newStatic(tok, w); err == nil && len(embed(text)) == 0 {
				t.Error("an empty vector")
			}
		}
	})
}
