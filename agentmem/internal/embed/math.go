package embed

import (
	"math"
	"slices"
	"sync"

	"golang.org/x/sys/cpu"
)

// The kernel computes blocks of 3 by 4 dot products, 8 terms at a time: its 12
// sums and 4 operands fill the 16 vector registers.
const (
	blockRows = 3
	blockCols = 4
	lanes     = 8
)

var haveAVX2 = cpu.X86.HasAVX2 && cpu.X86.HasFMA

type matrix struct {
	data               []float32
	rows, cols, stride int
}

func (m matrix) row(i int) []float32 { return m.data[i*m.stride:][:m.cols] }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// multiply sets out[i][j] to the dot product of row i of a and row j of b. The
// sizes must be multiples of the kernel's.
func multiply(out, a, b matrix) {
	// The kernel checks no bounds, so the far corners are checked here.
	_, _, _ = a.row(a.rows-1), b.row(b.rows - 1)[a.cols-1], out.row(a.rows - 1)[b.rows-1]
	for j := 0; j < b.rows; j += blockCols {
		for i := 0; i < a.rows; i += blockRows {
			if haveAVX2 {
				block(&out.data[i*out.stride+j], &a.data[i*a.stride], &b.data[j*b.stride], out.stride, a.stride, b.stride, a.cols)
			} else {
				plainBlock(out, a, b, i, j)
			}
		}
	}
}

//go:noescape
func block(out, a, b *float32, outStride, aStride, bStride, n int)

func plainBlock(out, a, b matrix, i0, j int) {
	b0, b1, b2, b3 := b.row(j), b.row(j+1), b.row(j+2), b.row(j+3)
	for i := i0; i < i0+blockRows; i++ {
		var s0, s1, s2, s3 float32
		for k, x := range a.row(i) {
			s0, s1, s2, s3 = s0+x*b0[k], s1+x*b1[k], s2+x*b2[k], s3+x*b3[k]
		}
		copy(out.row(i)[j:], []float32{s0, s1, s2, s3})
	}
}

func add(to, from []float32) {
	from = from[:len(to)]
	for i := range to {
		to[i] += from[i]
	}
}

func softmax(row []float32, scale float32) {
	peak := slices.Max(row)
	var sum float32
	for i, x := range row {
		row[i] = float32(math.Exp(float64((x - peak) * scale)))
		sum += row[i]
	}
	for i := range row {
		row[i] /= sum
	}
}

// The normal distribution function is tabulated from -6 to 6, and interpolated
// to within 1e-6. Calling Erf would take as long as all the multiplications.
const (
	normalReach = 6
	normalSteps = 256 // for each unit
)

var normalTable = sync.OnceValue(func() []float32 {
	table := make([]float32, 2*normalReach*normalSteps+2)
	for i := range table {
		table[i] = float32(0.5 + 0.5*math.Erf((float64(i)/normalSteps-normalReach)/math.Sqrt2))
	}
	return table
})

func gelu(v []float32) {
	table := normalTable()
	for i, x := range v {
		if x > -normalReach && x < normalReach {
			at := (x + normalReach) * normalSteps
			n := int(at)
			v[i] = x * (table[n] + (at-float32(n))*(table[n+1]-table[n]))
		} else if x < 0 {
			v[i] = 0
		}
	}
}
