package ledger

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"time"

	"github.com/torpor/torpor/agentmem/api"
)

// A Change is the body of an event.
type Change interface {
	name() string
	apply(tx Tx, e *event)
}

type event struct {
	seq, time    int64
	kind, body   string
	digest, hash []byte
	text         *string // nil once erased
}

func (e *event) link(previous []byte) []byte {
	h := sha256.New()
	fmt.Fprintf(h, "%x\n%d\n%d\n%s\n%x\n%s", previous, e.seq, e.time, e.kind, e.digest, e.body)
	return h.Sum(nil)
}

func digest(text string) []byte {
	sum := sha256.Sum256([]byte(text))
	return sum[:]
}

// Append logs a change, applies it and returns its sequence number.
func (tx Tx) Append(c Change) int64 {
	var text string
	if w, ok := c.(Write); ok {
		text, w.Text = w.Text, ""
		c = w
	}
	e := event{time: time.Now().UnixNano(), kind: c.name(), body: tx.encode(c), digest: digest(text), text: &text}
	var previous []byte
	for row := range tx.sql.Query(`SELECT seq, hash FROM events ORDER BY seq DESC LIMIT 1`) {
		row.Scan(&e.seq, &previous)
	}
	e.seq++
	e.hash = e.link(previous)
	tx.insert(&e)
	c.apply(tx, &e)
	return e.seq
}

func (tx Tx) insert(e *event) {
	tx.sql.Exec(`INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)`, e.seq, e.time, e.kind, e.body, e.digest, e.hash, e.text)
}

func (tx Tx) encode(v any) string {
	b, err := json.Marshal(v)
	tx.sql.Fail(err)
	return string(b)
}

func (tx Tx) decode(body string, v any) {
	if err := json.Unmarshal([]byte(body), v); err != nil {
		tx.sql.Fail(api.ErrCorrupt.Errorf("the store is damaged (%v); run agentmem verify", err))
	}
}

// Events returns part of the log, without the text of any record.
func (tx Tx) Events(after int64, limit int) []api.Event {
	events := []api.Event{}
	for row := range tx.sql.Query(`SELECT seq, time, type, body, hash FROM events WHERE seq > ? ORDER BY seq LIMIT ?`, after, limit) {
		var e event
		row.Scan(&e.seq, &e.time, &e.kind, &e.body, &e.hash)
		out := api.Event{Seq: e.seq, Time: time.Unix(0, e.time).UTC(), Type: e.kind, Hash: hex.EncodeToString(e.hash)}
		tx.decode(e.body, &out.Body)
		delete(out.Body, "text")
		delete(out.Body, "token")
		events = append(events, out)
	}
	return events
}
