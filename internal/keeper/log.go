package keeper

import (
	"log/slog"
	"os"
)

const maxLog = 1 << 20

// NewLog returns a logger on a file that was opened to append. It empties the file whenever that
// has grown past 1 MiB, since a guest can cause entries.
func NewLog(file *os.File) *slog.Logger {
	return slog.New(slog.NewTextHandler(boundedFile{file}, nil))
}

type boundedFile struct{ file *os.File }

func (b boundedFile) Write(entry []byte) (int, error) {
	if info, err := b.file.Stat(); err == nil && info.Size() > maxLog {
		if err := b.file.Truncate(0); err != nil {
			return 0, err
		}
	}
	return b.file.Write(entry)
}
