// Package sqlite runs transactions on a file that many processes share.
package sqlite

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"os"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"
)

const readers = 3

// DB has one connection for writing and a few for reading, each opened on
// first use. It runs no timer.
type DB struct {
	pool           *sql.DB
	writer, reader *stack
}

// Open opens the database at an absolute path, creating it for its owner alone.
func Open(path string) (*DB, error) {
	// SQLite copies this mode to the files that it makes beside the database.
	// An existing file must not be opened here: closing any descriptor of it
	// would drop the POSIX locks of this process's other connections.
	f, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL|os.O_RDWR, 0o600)
	if err == nil {
		err = f.Close()
	}
	if err != nil && !errors.Is(err, os.ErrExist) {
		return nil, err
	}
	options := url.Values{"_pragma": {
		"busy_timeout(250)", "journal_mode(wal)", "synchronous(full)",
		"secure_delete(on)", "cache_size(-1536)", "journal_size_limit(8388608)",
	}}
	pool, err := sql.Open("sqlite", (&url.URL{Scheme: "file", Path: path, RawQuery: options.Encode()}).String())
	if err != nil {
		return nil, err
	}
	return &DB{pool: pool, writer: newStack(1), reader: newStack(readers)}, nil
}

// Close waits for running transactions and closes the file.
func (db *DB) Close() error {
	db.writer.close()
	db.reader.close()
	return db.pool.Close()
}

// View runs fn on one consistent state.
func (db *DB) View(ctx context.Context, fn func(*Tx) error) error {
	return db.run(ctx, db.reader, "BEGIN", fn)
}

// Update runs fn as the only writer. If it returns nil, the changes are durable.
func (db *DB) Update(ctx context.Context, fn func(*Tx) error) error {
	return db.run(ctx, db.writer, "BEGIN IMMEDIATE", fn)
}

func (db *DB) run(ctx context.Context, idle *stack, begin string, fn func(*Tx) error) error {
	c, err := idle.take(ctx)
	if err != nil {
		return err
	}
	defer idle.put(c)

	// SQLite's own wait cannot be cancelled, so it is short and repeated.
	err = db.begin(c, begin)
	for busy(err) && ctx.Err() == nil {
		err = db.begin(c, begin)
	}
	if err != nil {
		return errors.Join(ctx.Err(), fmt.Errorf("open the database: %w", err))
	}
	committed := false
	defer func() {
		if !committed {
			// This fails only where SQLite has rolled back by itself.
			_, _ = c.ExecContext(context.Background(), "ROLLBACK")
		}
	}()
	tx := &Tx{ctx: ctx, conn: c}
	if err := fn(tx); tx.err == nil && err != nil {
		return err
	}
	tx.Exec("COMMIT")
	if committed = tx.err == nil; committed && tx.scrub {
		// A long read can hold this up. The old pages then go when they are next overwritten.
		_, _ = c.ExecContext(context.Background(), "PRAGMA wal_checkpoint(TRUNCATE)")
	}
	return tx.err
}

func (db *DB) begin(c *conn, statement string) error {
	if c.Conn == nil {
		opened, err := db.pool.Conn(context.Background())
		if err != nil {
			return err
		}
		c.Conn, c.stmts = opened, map[string]*sql.Stmt{}
	}
	_, err := c.ExecContext(context.Background(), statement)
	return err
}

func busy(err error) bool {
	e, ok := errors.AsType[*sqlite.Error](err)
	return ok && e.Code()&0xff == sqlite3.SQLITE_BUSY
}
