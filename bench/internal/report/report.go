// Package report holds what the benchmarks measured, and turns it into tables and charts.
package report

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// Version changes only when an older reader would misread a Row.
const Version = 1

// Row is the outcome of one benchmark. All of it was measured in one run.
type Row struct {
	Version int       `json:"version"`
	Name    string    `json:"name"`
	Date    time.Time `json:"date"`
	Machine string    `json:"machine"`
	Lane    string    `json:"lane"`
	Command string    `json:"command"`
	// Notes name the peers' versions, and what was left out and why.
	Notes  []string `json:"notes,omitempty"`
	Series []Series `json:"series"`
	Checks []Check  `json:"checks,omitempty"`
}

// Series sums up the samples of one measure. A percentile is the sample of that rank,
// so with fewer than 100 samples P99 is the largest.
type Series struct {
	Name    string  `json:"name"`
	Unit    string  `json:"unit"`
	Peer    bool    `json:"peer,omitempty"`
	Samples int     `json:"samples"`
	P50     float64 `json:"p50"`
	P99     float64 `json:"p99"`
	// Phases are those of the median sample, and add up to P50.
	Phases []Phase `json:"phases,omitempty"`
}

// Sample is one measurement.
type Sample struct {
	Value  float64
	Phases []Phase
}

// Phase is a part of a sample, in the same unit.
type Phase struct {
	Name  string  `json:"name"`
	Value float64 `json:"value"`
}

// Summarize needs at least one sample.
func Summarize(name, unit string, samples []Sample) Series {
	sorted := slices.SortedFunc(slices.Values(samples), func(a, b Sample) int { return cmp.Compare(a.Value, b.Value) })
	rank := func(percent int) Sample { return sorted[(len(sorted)*percent+99)/100-1] }
	return Series{Name: name, Unit: unit, Samples: len(sorted), P50: rank(50).Value, P99: rank(99).Value, Phases: rank(50).Phases}
}

// Check holds a figure against its target.
type Check struct {
	Name  string  `json:"name"`
	Value float64 `json:"value"`
	Unit  string  `json:"unit"`
	Limit float64 `json:"limit"`
	// AtLeast makes Limit the lowest value that passes, and not the highest.
	AtLeast bool `json:"at_least,omitempty"`
}

// Met reports whether the target holds.
func (c Check) Met() bool {
	if c.AtLeast {
		return c.Value >= c.Limit
	}
	return c.Value <= c.Limit
}

// Save writes the row into a folder of results, over any earlier run of it.
func (r Row) Save(dir string) error {
	r.Version = Version
	text, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, r.Name+".json"), append(text, '\n'), 0o666)
}

// Load reads what Save wrote.
func Load(dir, name string) (r Row, err error) {
	path := filepath.Join(dir, name+".json")
	text, err := os.ReadFile(path)
	if err != nil {
		return r, err
	}
	if err := json.Unmarshal(text, &r); err != nil {
		return r, fmt.Errorf("%s: %w", path, err)
	}
	if r.Version != Version {
		return r, fmt.Errorf("%s has version %d, and this program reads %d", path, r.Version, Version)
	}
	return r, nil
}

// figure prints a value to three significant digits or more, and never with an exponent.
func figure(value float64, unit string) string {
	decimals := 0
	if value != math.Trunc(value) {
		decimals = max(0, min(4, 2-int(math.Floor(math.Log10(math.Abs(value))))))
	}
	if unit != "" && unit != "×" {
		unit = " " + unit
	}
	return fmt.Sprintf("%.*f%s", decimals, value, unit)
}
