package embed

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// weights is a safetensors file: the length of a JSON header in 8 bytes, the
// header, and the tensors' data.
type weights struct {
	mapping, data []byte
	tensors       map[string]tensor
	err           error // the first failure of get
}

type tensor struct {
	Type    string `json:"dtype"`
	Shape   []int  `json:"shape"`
	Offsets [2]int `json:"data_offsets"`
}

func mapWeights(path string) (*weights, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	mapping, err := unix.Mmap(int(f.Fd()), 0, int(info.Size()), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %s: %w", weightsFile, err)
	}
	w, err := parseWeights(mapping)
	if err != nil {
		unix.Munmap(mapping)
		return nil, fmt.Errorf("%s: %w", weightsFile, err)
	}
	return w, nil
}

func parseWeights(file []byte) (*weights, error) {
	if len(file) < 8 || binary.LittleEndian.Uint64(file) > uint64(len(file)-8) {
		return nil, fmt.Errorf("the file is cut short, or not in safetensors format")
	}
	end := 8 + binary.LittleEndian.Uint64(file)
	w := &weights{mapping: file, data: file[end:]}
	if err := json.Unmarshal(file[8:end], &w.tensors); err != nil {
		return nil, err
	}
	delete(w.tensors, "__metadata__")
	return w, nil
}

func (w *weights) close() error { return unix.Munmap(w.mapping) }

// get returns a tensor of the given shape. Otherwise it sets w.err.
func (w *weights) get(name string, shape ...int) []float32 {
	t, ok := w.tensors[name]
	if !ok {
		t = w.tensors["bert."+name]
	}
	n := 1
	for _, d := range shape {
		if d <= 0 || d > len(w.data)/n {
			n = 0
			break
		}
		n *= d
	}
	from, to := t.Offsets[0], t.Offsets[1]
	if n == 0 || t.Type != "F32" || !slices.Equal(t.Shape, shape) || from < 0 || to < from || to > len(w.data) || to-from != 4*n {
		if w.err == nil {
			w.err = fmt.Errorf("%s has no whole float32 tensor %s of shape %v", weightsFile, name, shape)
		}
		return nil
	}
	return unsafe.Slice((*float32)(unsafe.Pointer(&w.data[from])), n)
}
