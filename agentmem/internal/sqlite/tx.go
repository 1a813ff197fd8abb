package sqlite

import (
	"context"
	"database/sql"
	"fmt"
	"iter"
)

// Tx is a transaction. Its first failure sticks: later statements do nothing
// and find nothing, and that failure is what View or Update returns.
type Tx struct {
	ctx   context.Context
	conn  *conn
	err   error
	scrub bool
}

// Scrub has the commit also empty the write-ahead log, which would otherwise
// keep copies of what the transaction deletes.
func (tx *Tx) Scrub() { tx.scrub = true }

// Fail aborts the transaction, unless err is nil.
func (tx *Tx) Fail(err error) {
	if tx.err == nil {
		tx.err = err
	}
}

// Err returns the first failure.
func (tx *Tx) Err() error { return tx.err }

func (tx *Tx) check(err error) bool {
	if err != nil {
		tx.Fail(fmt.Errorf("database: %w", err))
	}
	return tx.err == nil
}

// The driver starts a goroutine for each statement that has a cancellable
// context, so cancellation is checked between statements and rows instead.
func (tx *Tx) prepare(query string) *sql.Stmt {
	if tx.Fail(tx.ctx.Err()); tx.err != nil {
		return nil
	}
	s := tx.conn.stmts[query]
	if s == nil {
		var err error
		if s, err = tx.conn.PrepareContext(context.Background(), query); !tx.check(err) {
			return nil
		}
		tx.conn.stmts[query] = s
	}
	return s
}

// Exec runs a statement.
func (tx *Tx) Exec(query string, args ...any) {
	if s := tx.prepare(query); s != nil {
		_, err := s.Exec(args...)
		tx.check(err)
	}
}

// Row is the current row of a query.
type Row struct {
	tx   *Tx
	rows *sql.Rows
}

// Scan copies the row's columns and reports whether that worked.
func (r Row) Scan(dest ...any) bool { return r.tx.check(r.rows.Scan(dest...)) }

// Values returns the row's columns, whatever they are.
func (r Row) Values() []any {
	names, err := r.rows.Columns()
	r.tx.check(err)
	values, dest := make([]any, len(names)), make([]any, len(names))
	for i := range values {
		dest[i] = &values[i]
	}
	r.Scan(dest...)
	return values
}

// Query iterates over a result. The loop must not run the same query again.
func (tx *Tx) Query(query string, args ...any) iter.Seq[Row] {
	return func(yield func(Row) bool) {
		s := tx.prepare(query)
		if s == nil {
			return
		}
		rows, err := s.Query(args...)
		if !tx.check(err) {
			return
		}
		defer rows.Close()
		for tx.err == nil && rows.Next() && yield(Row{tx, rows}) {
			tx.Fail(tx.ctx.Err())
		}
		tx.check(rows.Err())
	}
}

// Column returns the values of a one-column query.
func Column[T any](tx *Tx, query string, args ...any) []T {
	var all []T
	for row := range tx.Query(query, args...) {
		var v T
		if row.Scan(&v) {
			all = append(all, v)
		}
	}
	return all
}

// Value returns the first value of a one-column query, or zero if there is none.
func Value[T any](tx *Tx, query string, args ...any) (v T) {
	for row := range tx.Query(query, args...) {
		row.Scan(&v)
		break
	}
	return v
}
