package main

import (
	"fmt"
	"math/rand/v2"
	"os"

	"golang.org/x/sys/unix"
)

const ledgerBlock, ledgerBlocks = 32 << 10, 32

// ledger is the same blocks in RAM and in a file, with the step that last wrote each.
type ledger struct {
	memory, buffer []byte
	file           *os.File
	written        [ledgerBlocks]int
	last           int
}

// openLedger keeps its file out of the page cache, so that a check reads the disk.
func openLedger() (l *ledger, err error) {
	l = new(ledger)
	if l.memory, err = unix.Mmap(-1, 0, (ledgerBlocks+1)*ledgerBlock, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON); err != nil {
		return nil, err
	}
	l.buffer = l.memory[ledgerBlocks*ledgerBlock:]
	l.file, err = os.OpenFile("/ledger", os.O_RDWR|os.O_CREATE|unix.O_DIRECT, 0o600)
	return l, err
}

// step checks every block, rewrites a few, and returns the number of the step before.
func (l *ledger) step(n int) (int, error) {
	for block, step := range l.written {
		off := block * ledgerBlock
		if step == 0 {
			continue
		}
		if _, err := l.file.ReadAt(l.buffer, int64(off)); err != nil {
			return 0, err
		}
		for where, data := range map[string][]byte{"RAM": l.memory[off:][:ledgerBlock], "disk": l.buffer} {
			if err := checkPattern(data, off, step); err != nil {
				return 0, fmt.Errorf("%s: %w", where, err)
			}
		}
	}
	random := rand.New(rand.NewPCG(uint64(n), 0))
	for range 4 {
		block := random.IntN(ledgerBlocks)
		data := l.memory[block*ledgerBlock:][:ledgerBlock]
		pattern(data, block*ledgerBlock, n)
		if _, err := l.file.WriteAt(data, int64(block*ledgerBlock)); err != nil {
			return 0, err
		}
		l.written[block] = n
	}
	before := l.last
	l.last = n
	return before, nil
}
