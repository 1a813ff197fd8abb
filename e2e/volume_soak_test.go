//go:build linuxguest && soak

package e2e

import (
	"os/exec"
	"testing"

	"github.com/torpor/torpor/sandbox"
)

const (
	gitWork = `set -e
		git config --global user.name Test; git config --global user.email test@example.com
		git init -q --template= --bare -b main /v/origin; git clone -q --template= /v/origin /v/first 2>/dev/null; cd /v/first
		mkdir json; cp -a /usr/lib/python3*/json/*.py json; git add .; git commit -qm one; git push -q origin main`
	moreGitWork = `set -e
		git config --global user.name Test; git config --global user.email test@example.com
		git clone -q --template= /v/origin /v/second; cd /v/second
		git mv json moved; echo more >>moved/tool.py; git commit -qam two; git gc -q; git push -q`
	// Each transaction reads and then writes, so a lock that did not hold would lose a count.
	sqliteWork = `
import sqlite3
db = sqlite3.connect("/v/db", timeout=600, isolation_level=None)
assert db.execute("pragma journal_mode").fetchone() == ("delete",)
db.execute("create table if not exists counts (n integer primary key, pad)")
for _ in range(10):
    db.execute("begin immediate")
    (n,) = db.execute("select count(*) from counts").fetchone()
    db.execute("insert into counts values (?, randomblob(3000))", (n + 1,))
    db.execute("commit")`
	sqliteCheck = `
import sqlite3
db = sqlite3.connect("/v/db")
print(*db.execute("select count(*), max(n) from counts").fetchone(), *db.execute("pragma integrity_check").fetchone())`
)

func TestSoakTwoCountersEndAt200(t *testing.T) {
	dir := t.TempDir()
	countTogether(t, dir, sharing(t, dir), sharing(t, dir), 100)
}

func TestSoakGitAndSQLiteOnAVolume(t *testing.T) {
	dir := t.TempDir()
	options := sandbox.Options{Template: debianTemplate(t), Volumes: []sandbox.Volume{{Dir: dir, Path: "/v"}}}
	a, b := create(t, options), create(t, options)

	sh(t, a, gitWork)
	suspend(t, a)
	sh(t, b, moreGitWork)
	if got := sh(t, a, "set -e; cd /v/first; git pull -q; git fsck --strict; git status --short; git log --format=%s"); got != "two\none" {
		t.Errorf("after a pull the first checkout has %q", got)
	}
	if out, err := exec.Command("git", "-C", dir+"/second", "fsck", "--strict").CombinedOutput(); err != nil {
		t.Errorf("git fsck on the host: %v\n%s", err, out)
	}

	together(t, []*sandbox.Sandbox{a, b}, "python3", "-c", sqliteWork)
	if got := output(t, a, "python3", "-c", sqliteCheck); got != "20 20 ok" {
		t.Errorf("rows, highest count and integrity: %s", got)
	}

	// flock(1) gives up by a timer's signal.
	if got := sh(t, a, "flock /v/lock flock -w 1 -E 7 /v/lock true; echo $?"); got != "7" {
		t.Errorf("flock -w on a held lock ended with %s", got)
	}
}
