package ledger

import (
	"iter"
	"time"

	"github.com/torpor/torpor/agentmem/api"
	"github.com/torpor/torpor/agentmem/internal/sqlite"
)

// Record is a memory or a checkpoint as it stands now.
type Record struct {
	api.Memory
	Seq int64
	// Since is when it took effect: its Seq, or the event that promoted it as a version.
	Since int64
	// Summary is the record that stands for this one since compaction, or 0.
	Summary int64
	live    bool
}

// A Name has versions. Facts and checkpoints have separate names.
type Name struct {
	Principal  string
	Checkpoint bool
	Key        string
}

// The last test lets SQLite use the partial indexes.
const named = `principal = ? AND checkpoint = ? AND key = ? AND key != ''`

// IsCheckpoint reports whether the record is saved state.
func (r *Record) IsCheckpoint() bool { return r.Kind == api.Checkpoint }

// Name returns the name of which the record is a version.
func (r *Record) Name() Name { return Name{r.Provenance.Principal, r.IsCheckpoint(), r.Key} }

// Shelf returns where the record lies.
func (r *Record) Shelf() Shelf { return Shelf{r.Provenance.Principal, r.Trusted()} }

// Record returns the record that an event wrote, or nil if it is gone.
func (tx Tx) Record(seq int64) *Record {
	for row := range tx.sql.Query(`SELECT body, ifnull(text, ''), trusted, since, live, summary, snapshot
		FROM records JOIN events USING (seq) WHERE seq = ?`, seq) {
		r := &Record{Seq: seq}
		var body, text string
		var trusted bool
		row.Scan(&body, &text, &trusted, &r.Since, &r.live, &r.Summary, &r.Snapshot)
		tx.decode(body, &r.Memory)
		r.Text = text
		if trusted && !r.Trusted() {
			r.Provenance.Trust, r.Provenance.Promoted = api.Trusted, true
		}
		return r
	}
	return nil
}

func (tx Tx) first(query string, args ...any) *Record {
	return tx.Record(sqlite.Value[int64](tx.sql, query, args...))
}

func (tx Tx) each(query string, args ...any) iter.Seq[*Record] {
	return func(yield func(*Record) bool) {
		for row := range tx.sql.Query(query, args...) {
			var seq int64
			row.Scan(&seq)
			if r := tx.Record(seq); r != nil && !yield(r) {
				return
			}
		}
	}
}

// ByID returns a principal's record with an id, or nil.
func (tx Tx) ByID(principal, id string) *Record {
	return tx.first(`SELECT seq FROM records WHERE id = ? AND principal = ?`, id, principal)
}

// Principals returns those who have a record with an id.
func (tx Tx) Principals(id string) []string {
	return sqlite.Column[string](tx.sql, `SELECT principal FROM records WHERE id = ?`, id)
}

// Withdrawn reports whether a record with an id was ever erased from a principal's quarantine.
func (tx Tx) Withdrawn(principal, id string) bool {
	return sqlite.Value[bool](tx.sql, `SELECT 1 FROM withdrawn WHERE id = ? AND principal = ?`, id, principal)
}

// Repeat returns the quarantined record with a fingerprint, or nil.
func (tx Tx) Repeat(fingerprint []byte) *Record {
	return tx.first(`SELECT seq FROM records WHERE fingerprint = ?`, fingerprint)
}

// A Sight says which quarantined versions a reader sees: all of them, or those
// of one session. The zero Sight sees none.
type Sight struct {
	All     bool
	Session string
}

// Shows reports whether the reader sees a record.
func (s Sight) Shows(r *Record) bool {
	return r.Trusted() || s.All || r.Provenance.Session == s.Session
}

// Current returns the latest version of a name that a reader sees, or nil.
func (tx Tx) Current(n Name, s Sight) *Record {
	var seq, since int64
	for row := range tx.sql.Query(`SELECT seq, since FROM records WHERE `+named+` AND trusted = 1 ORDER BY since DESC LIMIT 1`,
		n.Principal, n.Checkpoint, n.Key) {
		row.Scan(&seq, &since)
	}
	if s != (Sight{}) {
		for row := range tx.sql.Query(`SELECT seq FROM records WHERE `+named+` AND trusted = 0 AND since > ? AND (? OR session = ?)
			ORDER BY since DESC LIMIT 1`, n.Principal, n.Checkpoint, n.Key, since, s.All, s.Session) {
			row.Scan(&seq)
		}
	}
	return tx.Record(seq)
}

// LastVersion returns the highest version of a name, whatever its trust.
func (tx Tx) LastVersion(n Name) int64 {
	return sqlite.Value[int64](tx.sql, `SELECT version FROM records WHERE `+named+` ORDER BY version DESC LIMIT 1`,
		n.Principal, n.Checkpoint, n.Key)
}

// Versions yields the versions of a name after a given one, oldest first.
func (tx Tx) Versions(n Name, after int64) iter.Seq[*Record] {
	return tx.each(`SELECT seq FROM records WHERE `+named+` AND version > ? ORDER BY version`, n.Principal, n.Checkpoint, n.Key, after)
}

// Names yields, in order, the names that start with prefix's key and lie beyond after.
func (tx Tx) Names(prefix Name, after string, reverse bool) iter.Seq[Name] {
	low, high, order := max(prefix.Key, after), pastPrefix(prefix.Key), ""
	if reverse {
		low, order = prefix.Key, " DESC"
		if after != "" {
			high = min(high, after)
		}
	}
	return func(yield func(Name) bool) {
		for row := range tx.sql.Query(`SELECT DISTINCT key FROM records WHERE principal = ? AND checkpoint = ?
			AND key != '' AND key >= ? AND key < ? AND key != ? ORDER BY key`+order, prefix.Principal, prefix.Checkpoint, low, high, after) {
			n := prefix
			if !row.Scan(&n.Key) || !yield(n) {
				return
			}
		}
	}
}

// Memories yields a principal's memories in the order that they took effect, so
// that writing them again in that order gives each key the same current version.
func (tx Tx) Memories(principal string, after int64) iter.Seq[*Record] {
	return tx.each(`SELECT seq FROM records WHERE +principal = ? AND NOT checkpoint AND since > ? ORDER BY since`, principal, after)
}

// Quarantined yields the quarantined records of a principal, or of all if it is "".
func (tx Tx) Quarantined(principal string, after int64) iter.Seq[*Record] {
	return tx.each(`SELECT seq FROM records WHERE NOT trusted AND ?1 IN ('', principal) AND seq > ?2 ORDER BY seq`, principal, after)
}

// Use notes that a record was read n more times.
func (tx Tx) Use(seq int64, n int, at time.Time) {
	tx.sql.Exec(`INSERT INTO uses SELECT seq, ?2, ?3 FROM records WHERE seq = ?1
		ON CONFLICT DO UPDATE SET count = count + ?2, time = ?3`, seq, n, at.Unix())
}

// Heat is what decides whether a record belongs in the hot tier.
type Heat struct {
	Seq        int64
	Kind       string
	Importance float64
	Pinned     bool
	Uses       int
	Touched    int64 // when it happened or was last used, in Unix seconds
}

// Heats yields the heat of each current memory on a shelf, but for those that
// have a summary and have not been used since it was made.
func (tx Tx) Heats(s Shelf) iter.Seq[Heat] {
	return func(yield func(Heat) bool) {
		for row := range tx.sql.Query(`SELECT seq, kind, importance, pinned, ifnull(count, 0), max(r.time, ifnull(u.time, r.time))
			FROM records r LEFT JOIN uses u USING (seq) WHERE +principal = ? AND trusted = ? AND live
			AND (summary = 0 OR u.time > (SELECT time / 1000000000 FROM events WHERE seq = r.summary))`,
			s.Principal, s.Trusted) {
			var h Heat
			if !row.Scan(&h.Seq, &h.Kind, &h.Importance, &h.Pinned, &h.Uses, &h.Touched) || !yield(h) {
				return
			}
		}
	}
}

// Stale returns, thread by thread, the unpinned and unkeyed episodes of a shelf
// that have no summary, are not one, and were last touched before a time.
func (tx Tx) Stale(s Shelf, before time.Time, summaries string) []int64 {
	return sqlite.Column[int64](tx.sql, `SELECT seq FROM records r LEFT JOIN uses u USING (seq)
		WHERE +principal = ? AND trusted = ? AND kind = ? AND key = '' AND NOT pinned AND summary = 0
		AND max(r.time, ifnull(u.time, r.time)) <= ? AND session != ? ORDER BY thread, seq`,
		s.Principal, s.Trusted, api.Episodic, before.Unix(), summaries)
}
