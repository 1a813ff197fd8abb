#include "textflag.h"

// COLUMN multiplies one row of b into the sums of the three rows of a.
#define COLUMN(b, s0, s1, s2) \
	VMOVUPS     b, Y15;       \
	VFMADD231PS Y12, Y15, s0; \
	VFMADD231PS Y13, Y15, s1; \
	VFMADD231PS Y14, Y15, s2

// STORE folds four sums of eight lanes into four floats of one row of out.
#define STORE(s0, s1, s2, s3, low) \
	VHADDPS      s1, s0, s0;    \
	VHADDPS      s3, s2, s2;    \
	VHADDPS      s2, s0, s0;    \
	VEXTRACTF128 $1, s0, X15;   \
	VADDPS       X15, low, low; \
	VMOVUPS      low, (DI);     \
	LEAQ         (DI)(R8*4), DI

// func block(out, a, b *float32, outStride, aStride, bStride, n int)
TEXT ·block(SB), NOSPLIT, $0-56
	MOVQ out+0(FP), DI
	MOVQ a+8(FP), SI
	MOVQ b+16(FP), BX
	MOVQ outStride+24(FP), R8
	MOVQ aStride+32(FP), R9
	MOVQ bStride+40(FP), R10
	MOVQ n+48(FP), CX
	LEAQ (BX)(R10*8), DX      // the third row of b

	VXORPS Y0, Y0, Y0
	VXORPS Y1, Y1, Y1
	VXORPS Y2, Y2, Y2
	VXORPS Y3, Y3, Y3
	VXORPS Y4, Y4, Y4
	VXORPS Y5, Y5, Y5
	VXORPS Y6, Y6, Y6
	VXORPS Y7, Y7, Y7
	VXORPS Y8, Y8, Y8
	VXORPS Y9, Y9, Y9
	VXORPS Y10, Y10, Y10
	VXORPS Y11, Y11, Y11

loop:
	VMOVUPS (SI), Y12
	VMOVUPS (SI)(R9*4), Y13
	VMOVUPS (SI)(R9*8), Y14
	COLUMN((BX), Y0, Y4, Y8)
	COLUMN((BX)(R10*4), Y1, Y5, Y9)
	COLUMN((DX), Y2, Y6, Y10)
	COLUMN((DX)(R10*4), Y3, Y7, Y11)
	ADDQ    $32, SI
	ADDQ    $32, BX
	ADDQ    $32, DX
	SUBQ    $8, CX
	JG      loop

	STORE(Y0, Y1, Y2, Y3, X0)
	STORE(Y4, Y5, Y6, Y7, X4)
	STORE(Y8, Y9, Y10, Y11, X8)
	VZEROUPPER
	RET
