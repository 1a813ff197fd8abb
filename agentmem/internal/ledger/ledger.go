// Package ledger is the stored form of a memory: a hash-chained log of events,
// and the state that follows from it. It holds no policy.
//
//	hash = SHA-256(previous hash, seq, time, type, body, SHA-256(text))
//
// A record's text is kept once, beside the event that wrote it. The chain
// covers only its digest, so the text can be erased and the chain still holds.
// The state changes only in apply, which is also how Verify rebuilds it.
// Vectors and counts of use are caches, outside the log.
package ledger

import (
	"context"
	"fmt"

	"github.com/torpor/torpor/agentmem/internal/sqlite"
)

const version = 1

const schema = `
CREATE TABLE events (
	seq INTEGER PRIMARY KEY, time INTEGER NOT NULL, type TEXT NOT NULL, body TEXT NOT NULL,
	digest BLOB NOT NULL, hash BLOB NOT NULL, text TEXT);

CREATE TABLE records (
	seq INTEGER PRIMARY KEY,    -- of the event that wrote it
	principal TEXT NOT NULL, id TEXT NOT NULL, trusted INTEGER NOT NULL,
	checkpoint INTEGER NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL, version INTEGER NOT NULL,
	since INTEGER NOT NULL,     -- the event that wrote it or promoted it as a version; the latest wins
	live INTEGER NOT NULL,      -- searchable: no checkpoint, and not superseded
	thread TEXT NOT NULL, time INTEGER NOT NULL, importance REAL NOT NULL, pinned INTEGER NOT NULL,
	session TEXT NOT NULL, size INTEGER NOT NULL,
	summary INTEGER NOT NULL,   -- the record that stands for it since compaction, or 0
	snapshot TEXT NOT NULL, fingerprint BLOB);
CREATE UNIQUE INDEX records_id ON records (id, principal);
CREATE INDEX records_key ON records (principal, checkpoint, key, trusted, since) WHERE key != '';
CREATE INDEX records_version ON records (principal, checkpoint, key, version) WHERE key != '';
CREATE INDEX records_thread ON records (principal, trusted, thread, seq) WHERE live AND thread != '';
CREATE INDEX records_since ON records (since);
CREATE INDEX records_summary ON records (summary) WHERE summary != 0;
CREATE INDEX records_repeat ON records (fingerprint) WHERE fingerprint IS NOT NULL;
CREATE TABLE origins (source TEXT, seq INTEGER, PRIMARY KEY (source, seq)) WITHOUT ROWID;
CREATE TABLE shelves (name TEXT PRIMARY KEY, records INTEGER NOT NULL, bytes INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE sessions (id TEXT PRIMARY KEY, token BLOB NOT NULL UNIQUE, state TEXT NOT NULL);
CREATE TABLE revocations (source TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE withdrawn (id TEXT, principal TEXT, PRIMARY KEY (id, principal)) WITHOUT ROWID;

CREATE TABLE uses (seq INTEGER PRIMARY KEY, count INTEGER NOT NULL, time INTEGER NOT NULL);
CREATE TABLE vectors (
	n INTEGER PRIMARY KEY AUTOINCREMENT, seq INTEGER NOT NULL UNIQUE, shelf TEXT NOT NULL, vector BLOB NOT NULL);
CREATE TABLE unembedded (shelf TEXT, seq INTEGER, PRIMARY KEY (shelf, seq)) WITHOUT ROWID;
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
`

// Ledger is an open store. Any number of processes may have it open.
type Ledger struct{ db *sqlite.DB }

// Tx reads the state and, in Update, appends events. Its first failure sticks.
type Tx struct{ sql *sqlite.Tx }

// Open opens or creates the store in the file at an absolute path.
func Open(ctx context.Context, path string) (*Ledger, error) {
	db, err := sqlite.Open(path)
	if err != nil {
		return nil, err
	}
	var found int
	readVersion := func(tx *sqlite.Tx) error {
		found = sqlite.Value[int](tx, `PRAGMA user_version`)
		return nil
	}
	if err = db.View(ctx, readVersion); err == nil && found == 0 {
		err = db.Update(ctx, func(tx *sqlite.Tx) error {
			if readVersion(tx); found == 0 {
				tx.Exec(schema + fmt.Sprintf(`PRAGMA user_version = %d`, version))
			}
			return nil
		})
	}
	if err == nil && found > version {
		err = fmt.Errorf("it has format %d and this release reads format %d", found, version)
	}
	if err != nil {
		db.Close()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &Ledger{db}, nil
}

// Close closes the store.
func (l *Ledger) Close() error { return l.db.Close() }

// View runs fn on one consistent state.
func (l *Ledger) View(ctx context.Context, fn func(Tx) error) error {
	return l.db.View(ctx, func(tx *sqlite.Tx) error { return fn(Tx{tx}) })
}

// Update makes all of fn's changes durable, or none.
func (l *Ledger) Update(ctx context.Context, fn func(Tx) error) error {
	return l.db.Update(ctx, func(tx *sqlite.Tx) error { return fn(Tx{tx}) })
}

// Err returns the transaction's first failure.
func (tx Tx) Err() error { return tx.sql.Err() }

// Setting returns a note that the store keeps outside the log.
func (tx Tx) Setting(name string) string {
	return sqlite.Value[string](tx.sql, `SELECT value FROM settings WHERE name = ?`, name)
}

// Set changes a setting.
func (tx Tx) Set(name, value string) {
	tx.sql.Exec(`REPLACE INTO settings VALUES (?, ?)`, name, value)
}
