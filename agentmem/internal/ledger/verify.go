package ledger

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/agentmem/api"
	"github.com/torpor/torpor/agentmem/internal/sqlite"
)

var stateTables = []string{"records", "origins", "shelves", "sessions", "revocations", "withdrawn"}

// Verify checks the chain, replays it into a scratch store under dir, and
// compares the two states. If head is not empty, the chain must pass through it.
func (l *Ledger) Verify(ctx context.Context, dir, head string) (v api.Verified, err error) {
	scratch, err := os.MkdirTemp(dir, "verify-")
	if err != nil {
		return v, err
	}
	rebuilt, err := Open(ctx, filepath.Join(scratch, "rebuilt.db"))
	// Its files are open now. Without a name, a crash cannot leave a copy of every text behind.
	removed := os.RemoveAll(scratch)
	if err != nil {
		return v, err
	}
	defer rebuilt.Close()
	if removed != nil {
		return v, removed
	}

	err = l.View(ctx, func(have Tx) error {
		for _, index := range have.indexes() {
			// A search makes FTS5 notice other connections' writes. Its integrity
			// check alone does not, and would look for segments that have gone.
			sqlite.Value[int64](have.sql, `SELECT rowid FROM `+index+`('a') LIMIT 1`)
		}
		if result := sqlite.Value[string](have.sql, `PRAGMA integrity_check(1)`); result != "ok" {
			return api.ErrCorrupt.Errorf("the database file is damaged: %s", result)
		}
		return rebuilt.Update(ctx, func(want Tx) error {
			if v, err = have.replay(want, head, want.insert); err != nil {
				return err
			}
			for _, table := range stateTables {
				if err := compare(have, want, table, table); err != nil {
					return err
				}
			}
			for _, index := range want.indexes() {
				for _, tx := range []Tx{have, want} {
					tx.sql.Exec(`CREATE VIRTUAL TABLE IF NOT EXISTS temp.terms_` + index + ` USING fts5vocab(main, ` + index + `, instance)`)
				}
				if err := compare(have, want, "search index", "temp.terms_"+index); err != nil {
					return err
				}
			}
			return nil
		})
	})
	return v, err
}

// Rebuild replaces the state with the one that follows from the log.
func (l *Ledger) Rebuild(ctx context.Context) error {
	return l.Update(ctx, func(tx Tx) error {
		for _, index := range tx.indexes() {
			tx.sql.Exec(`DROP TABLE ` + index)
		}
		for _, table := range append([]string{"vectors", "unembedded"}, stateTables...) {
			tx.sql.Exec(`DELETE FROM ` + table)
		}
		_, err := tx.replay(tx, "", func(*event) {})
		return err
	})
}

func (tx Tx) indexes() []string {
	return sqlite.Column[string](tx.sql, `SELECT name FROM sqlite_schema WHERE name GLOB 'words_*' AND substr(name, 7) NOT GLOB '*[^0-9a-f]*'`)
}

// replay checks each event of tx, passes it to keep, and applies it to into.
func (tx Tx) replay(into Tx, head string, keep func(*event)) (api.Verified, error) {
	var v api.Verified
	var previous []byte
	for last := sqlite.Value[int64](tx.sql, `SELECT ifnull(max(seq), 0) FROM events`); v.Events < last && into.Err() == nil; {
		v.Events++
		e := event{seq: v.Events}
		for row := range tx.sql.Query(`SELECT time, type, body, digest, hash, text FROM events WHERE seq = ?`, e.seq) {
			row.Scan(&e.time, &e.kind, &e.body, &e.digest, &e.hash, &e.text)
		}
		change := blank(e.kind)
		switch {
		case e.hash == nil:
			return v, api.ErrCorrupt.Errorf("event %d is missing from the log", e.seq)
		case !bytes.Equal(e.hash, e.link(previous)):
			return v, api.ErrCorrupt.Errorf("event %d does not match its hash", e.seq)
		case e.text != nil && !bytes.Equal(e.digest, digest(*e.text)):
			return v, api.ErrCorrupt.Errorf("the text of event %d was changed", e.seq)
		case change == nil:
			return v, api.ErrCorrupt.Errorf("event %d has the unknown type %q", e.seq, e.kind)
		}
		keep(&e)
		into.decode(e.body, change)
		change.apply(into, &e)
		if previous, v.Head = e.hash, hex.EncodeToString(e.hash); v.Head == head {
			head = ""
		}
	}
	if head != "" {
		return v, api.ErrCorrupt.Errorf("the log does not contain %s: it was cut short or rewritten", head)
	}
	if seq := sqlite.Value[int64](into.sql, `SELECT seq FROM records JOIN events USING (seq) WHERE text IS NULL`); seq != 0 {
		return v, api.ErrCorrupt.Errorf("the text of event %d is missing, and no event erased it", seq)
	}
	v.Records = sqlite.Value[int64](into.sql, `SELECT count(*) FROM records`)
	return v, nil
}

func compare(have, want Tx, what, table string) error {
	if have.checksum(table) != want.checksum(table) {
		return api.ErrCorrupt.Errorf("the state (%s) differs from what the log gives; verify --repair rebuilds it", what)
	}
	return nil
}

// checksum does not depend on the order of rows, so that none need be sorted.
func (tx Tx) checksum(table string) (sum [sha256.Size]byte) {
	for row := range tx.sql.Query(`SELECT * FROM ` + table) {
		for i, b := range sha256.Sum256(fmt.Appendf(nil, "%#v", row.Values())) {
			sum[i] ^= b
		}
	}
	return sum
}
