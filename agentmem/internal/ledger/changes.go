package ledger

import (
	"cmp"
	"slices"

	"github.com/torpor/torpor/agentmem/api"
	"github.com/torpor/torpor/agentmem/internal/sqlite"
)

// blank returns an empty change of the named type, or nil.
func blank(name string) Change {
	for _, c := range []Change{&Write{}, &Promote{}, &Forget{}, &Revoke{}, &Snapshot{}, &Session{}, &Exposure{}} {
		if c.name() == name {
			return c
		}
	}
	return nil
}

// Write adds a record.
type Write struct {
	api.Memory
	// Fingerprint lets Repeat find the record while it is in quarantine.
	Fingerprint []byte `json:"fingerprint,omitempty"`
	// Summarizes lists the records that this one stands for.
	Summarizes []int64 `json:"summarizes,omitempty"`
}

func (Write) name() string { return "write" }

func (w Write) apply(tx Tx, e *event) {
	r := Record{Memory: w.Memory, Seq: e.seq}
	if e.text != nil {
		r.Text = *e.text
	}
	p := &r.Provenance
	tx.sql.Exec(`INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?, ?, ?, 0, '', nullif(?, x''))`,
		r.Seq, p.Principal, r.ID, r.Trusted(), r.IsCheckpoint(), r.Kind, r.Key, r.Version, r.Seq,
		r.Thread, cmp.Or(r.Time, p.Time).Unix(), r.Importance, r.Pinned, p.Session, len(r.Text), w.Fingerprint)
	for _, source := range p.Origins {
		tx.sql.Exec(`INSERT OR IGNORE INTO origins VALUES (?, ?)`, source, r.Seq)
	}
	for _, seq := range w.Summarizes {
		tx.sql.Exec(`UPDATE records SET summary = ? WHERE seq = ?`, r.Seq, seq)
	}
	tx.shelve(&r)
}

// Promote releases a record from quarantine.
type Promote struct {
	Seq int64  `json:"record"`
	By  string `json:"by"`
}

func (Promote) name() string { return "promote" }

func (p Promote) apply(tx Tx, e *event) {
	r := tx.Record(p.Seq)
	if r == nil {
		return
	}
	tx.unshelve(r)
	tx.sql.Exec(`UPDATE records SET trusted = 1, since = iif(key = '', since, ?), fingerprint = NULL WHERE seq = ?`, e.seq, r.Seq)
	r.Provenance.Trust = api.Trusted
	tx.shelve(r)
}

// Forget erases records.
type Forget struct {
	Seqs []int64 `json:"records"`
	By   string  `json:"by"`
}

func (Forget) name() string { return "forget" }

func (f Forget) apply(tx Tx, _ *event) {
	for _, seq := range f.Seqs {
		tx.erase(seq)
	}
}

// Revoke erases everything that came from a source, and remembers the source.
type Revoke struct {
	Source string `json:"source"`
	By     string `json:"by"`
}

func (Revoke) name() string { return "revoke" }

func (r Revoke) apply(tx Tx, _ *event) {
	tx.sql.Exec(`INSERT OR IGNORE INTO revocations VALUES (?)`, r.Source)
	for _, seq := range tx.From(r.Source) {
		tx.erase(seq)
	}
}

// Snapshot notes the VM snapshot that was taken at a checkpoint.
type Snapshot struct {
	Seq int64  `json:"record"`
	ID  string `json:"snapshot"`
}

func (Snapshot) name() string { return "snapshot" }

func (s Snapshot) apply(tx Tx, _ *event) {
	tx.sql.Exec(`UPDATE records SET snapshot = ? WHERE seq = ?`, s.ID, s.Seq)
}

// Session opens a session, and is its state from then on.
type Session struct {
	ID        string `json:"id"`
	Token     []byte `json:"token"` // its SHA-256
	Kind      string `json:"kind"`
	Principal string `json:"principal"`
	UID       int    `json:"uid"`
	Tainted   bool   `json:"tainted,omitempty"`
	// Origins are the sources that its writes inherit.
	Origins []string `json:"origins,omitempty"`
	// Read holds the ids of the last records that it took them from.
	Read []string `json:"read,omitempty"`
}

const maxRead = 64

func (Session) name() string { return "session" }

func (s Session) apply(tx Tx, _ *event) {
	tx.sql.Exec(`REPLACE INTO sessions VALUES (?, ?, ?)`, s.ID, s.Token, tx.encode(s))
}

// Exposure notes what a session has read.
type Exposure struct {
	Session string   `json:"session"`
	Tainted bool     `json:"tainted,omitempty"`
	Origins []string `json:"origins,omitempty"`
	Read    []string `json:"read,omitempty"`
}

func (Exposure) name() string { return "exposure" }

func (x Exposure) apply(tx Tx, e *event) {
	s := tx.Session(x.Session)
	if s == nil {
		return
	}
	s.Tainted = s.Tainted || x.Tainted
	s.Origins = Union(s.Origins, x.Origins)
	s.Read = Union(s.Read, x.Read)
	s.Read = s.Read[max(0, len(s.Read)-maxRead):]
	s.apply(tx, e)
}

// Union returns the distinct strings of the lists, in order of appearance.
func Union(lists ...[]string) []string {
	seen := map[string]bool{}
	return slices.DeleteFunc(slices.Concat(lists...), func(s string) bool {
		again := seen[s]
		seen[s] = true
		return again
	})
}

// erase removes a record and its text. Episodes that it summarized stand for
// themselves again, and an older version of its key becomes current.
func (tx Tx) erase(seq int64) {
	r := tx.Record(seq)
	if r == nil {
		return
	}
	tx.unshelve(r)
	for _, source := range r.Provenance.Origins {
		tx.sql.Exec(`DELETE FROM origins WHERE source = ? AND seq = ?`, source, seq)
	}
	tx.sql.Exec(`DELETE FROM records WHERE seq = ?`, seq)
	tx.sql.Exec(`DELETE FROM uses WHERE seq = ?`, seq)
	tx.sql.Exec(`UPDATE records SET summary = 0 WHERE summary = ? AND summary != 0`, seq)
	tx.sql.Exec(`UPDATE events SET text = NULL WHERE seq = ?`, seq)
	tx.sql.Scrub()
	if !r.Trusted() {
		tx.sql.Exec(`INSERT OR IGNORE INTO withdrawn VALUES (?, ?)`, r.ID, r.Provenance.Principal)
	}
	if r.live && r.Trusted() && r.Key != "" {
		if older := tx.Current(r.Name(), Sight{}); older != nil {
			tx.index(older)
		}
	}
}

// From returns the records that have source among their origins.
func (tx Tx) From(source string) []int64 {
	return sqlite.Column[int64](tx.sql, `SELECT seq FROM origins WHERE source = ? ORDER BY seq`, source)
}

// Revoked reports whether source was revoked.
func (tx Tx) Revoked(source string) bool {
	return sqlite.Value[bool](tx.sql, `SELECT 1 FROM revocations WHERE source = ?`, source)
}

// Session returns the session with an id, or nil.
func (tx Tx) Session(id string) *Session {
	return tx.session(`SELECT state FROM sessions WHERE id = ?`, id)
}

// SessionOf returns the session whose token has a digest, or nil.
func (tx Tx) SessionOf(token []byte) *Session {
	return tx.session(`SELECT state FROM sessions WHERE token = ?`, token)
}

func (tx Tx) session(query string, arg any) *Session {
	state := sqlite.Value[string](tx.sql, query, arg)
	if state == "" {
		return nil
	}
	s := new(Session)
	tx.decode(state, s)
	return s
}
