module github.com/torpor/torpor

go 1.26.8

require (
	github.com/google/go-cmp v0.7.0 // indirect
	github.com/klauspost/compress v1.21.0 // indirect
	golang.org/x/sys v0.51.0 // indirect
	pgregory.net/rapid v1.3.0 // indirect
)
