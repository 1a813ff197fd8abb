package ledger

import (
	"database/sql"
	"iter"

	"github.com/torpor/torpor/agentmem/internal/sqlite"
)

const modelSetting = "model"

// Model identifies what made the stored vectors.
func (tx Tx) Model() string { return tx.Setting(modelSetting) }

// SetModel drops the vectors of any other model and queues their records again.
func (tx Tx) SetModel(id string) {
	if tx.Model() != id {
		tx.sql.Exec(`INSERT OR IGNORE INTO unembedded SELECT shelf, seq FROM vectors`)
		tx.sql.Exec(`DELETE FROM vectors`)
		tx.Set(modelSetting, id)
	}
}

// Unembedded returns the newest records of a shelf that have no vector.
func (tx Tx) Unembedded(s Shelf, limit int) []*Record {
	var records []*Record
	for r := range tx.each(`SELECT seq FROM unembedded WHERE shelf = ? ORDER BY seq DESC LIMIT ?`, s.table(), limit) {
		records = append(records, r)
	}
	return records
}

// Backlog counts the records of a shelf that have no vector.
func (tx Tx) Backlog(s Shelf) int {
	return sqlite.Value[int](tx.sql, `SELECT count(*) FROM unembedded WHERE shelf = ?`, s.table())
}

// PutVector stores a record's vector, unless the record has left the queue.
func (tx Tx) PutVector(s Shelf, seq int64, vector []byte) {
	tx.sql.Exec(`INSERT INTO vectors (seq, shelf, vector) SELECT seq, shelf, ? FROM unembedded WHERE shelf = ? AND seq = ?`, vector, s.table(), seq)
	tx.sql.Exec(`DELETE FROM unembedded WHERE shelf = ? AND seq = ?`, s.table(), seq)
}

// Vector returns the vector of a searchable record on a shelf, or nil.
func (tx Tx) Vector(s Shelf, seq int64) []byte {
	return sqlite.Value[[]byte](tx.sql, `SELECT vector FROM vectors WHERE seq = ? AND shelf = ?`, seq, s.table())
}

// Vectors yields a shelf's vectors that were stored since *cursor, which it
// advances. A vector is valid until the next.
func (tx Tx) Vectors(s Shelf, cursor *int64) iter.Seq2[int64, []byte] {
	return func(yield func(int64, []byte) bool) {
		for row := range tx.sql.Query(`SELECT n, seq, iif(shelf = ?, vector, NULL) FROM vectors WHERE n > ? ORDER BY n`, s.table(), *cursor) {
			var seq int64
			var vector sql.RawBytes
			if row.Scan(cursor, &seq, &vector); vector != nil && !yield(seq, vector) {
				return
			}
		}
	}
}

// LastVector returns the highest cursor that Vectors has had so far.
func (tx Tx) LastVector() int64 {
	return sqlite.Value[int64](tx.sql, `SELECT seq FROM sqlite_sequence WHERE name = 'vectors'`)
}
