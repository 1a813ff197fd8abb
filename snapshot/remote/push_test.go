package remote

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/snapshot/remote/internal/bucket"
)

func plainAndEncrypted(t *testing.T, test func(t *testing.T, c Config)) {
	for name, key := range map[string][]byte{"plain": nil, "encrypted": testKey} {
		t.Run(name, func(t *testing.T) {
			c := newPlace(t)
			c.Key = key
			test(t, c)
		})
	}
}

func TestRoundTrip(t *testing.T) {
	plainAndEncrypted(t, func(t *testing.T, c Config) {
		const change, slack = 256 << 10, 24 << 10
		a, b := newHost(t, c), newHost(t, c)
		first := a.first(objectSize + mib)
		var done, total int64
		check(t, a.Push(t.Context(), a.store, first.id, func(d, n int64) { done, total = d, n }))
		if done != total || total < objectSize {
			t.Errorf("progress ended at %d of %d", done, total)
		}
		second := a.commit(first, mib, noise(change))
		check(t, a.store.Tag(second.id, "v:2"))
		check(t, a.store.SaveWorkingSet(second.id, []uint32{9, 4}))
		if sent := a.push(second); sent > change+slack {
			t.Errorf("a change of %d bytes sent %d", change, sent)
		}
		if sent := a.push(second); sent > slack {
			t.Errorf("a repeated push sent %d bytes", sent)
		}

		b.pull(first)
		if received := b.pull(second); received > change+2*slack {
			t.Errorf("a change of %d bytes fetched %d", change, received)
		}
		for _, ref := range []string{"v:2", strings.ToUpper(string(second.id[:10]))} {
			if info, err := b.Pull(t.Context(), b.store, ref, nil); info.ID != second.id || !slices.Equal(info.Tags, []string{"v:2"}) {
				t.Errorf("%s is %+v, %v", ref, info, err)
			}
		}
		if ws := b.store.WorkingSet(second.id); !slices.Equal(ws, []uint32{9, 4}) {
			t.Errorf("working set: %v", ws)
		}
		if infos, err := b.List(t.Context()); err != nil || len(infos) != 2 || infos[1].Parent != first.id {
			t.Errorf("List = %+v, %v", infos, err)
		}
		for _, ref := range []string{"", "../torpor.json", "nothing", strings.Repeat("0", 32)} {
			_, err := b.Pull(t.Context(), b.store, ref, nil)
			wantError(t, err, snapshot.ErrNotFound)
		}
	})
}

func TestPushFillsInWhatAnEarlierOneLeftOut(t *testing.T) {
	c := newPlace(t)
	a := newHost(t, c)
	parent := a.commit(a.first(2*mib), 0, noise(2*mib))
	child := a.commit(parent, 0, make([]byte, mib))
	if sent := a.push(child); sent > 3*mib+mib/8 {
		t.Errorf("sent %d bytes, so also frames that only the parent needs", sent)
	}
	if sent := a.push(parent); sent > mib+mib/8 {
		t.Errorf("sent %d bytes, so also frames that the remote has", sent)
	}
	b := newHost(t, c)
	b.pull(child)
	b.pull(parent)
}

func TestEncryption(t *testing.T) {
	c := newPlace(t)
	c.Key = testKey
	a := newHost(t, c)
	s := a.first(mib)
	a.push(s)
	for _, o := range slices.Concat(a.objects(dataFolder), a.objects(recordFolder)) {
		if b := a.object(o.Key); bytes.Contains(b, s.ram[100:116]) || bytes.Contains(b, []byte("manifest")) {
			t.Errorf("%s is in the clear", o.Key)
		}
	}
	other := a.commit(s, 0, noise(page))
	check(t, a.real.Put(t.Context(), recordKey(other.id), a.object(recordKey(s.id)), bucket.Any))
	c.Timeout = time.Second
	b := newHost(t, c)
	_, err := b.Pull(t.Context(), b.store, string(other.id), nil)
	wantError(t, err, snapshot.ErrDamaged, "fails authentication")

	plain := newPlace(t)
	p := newHost(t, plain)
	p.push(p.first(page))
	wrong, none := c, c
	wrong.Key, none.Key, plain.Key = bytes.ToUpper(testKey), nil, testKey
	for want, c := range map[string]Config{"with another": wrong, "no key was given": none, "is not encrypted": plain} {
		h := newHost(t, c)
		wantError(t, h.Push(t.Context(), a.store, s.id, nil), ErrWrongKey, want)
	}
}

func TestDamageIsNamedAndAPushMendsALoss(t *testing.T) {
	plainAndEncrypted(t, func(t *testing.T, c Config) {
		a := newHost(t, c)
		s := a.first(mib / 4)
		a.push(s)
		objects := slices.Concat(a.objects(dataFolder), a.objects(recordFolder))
		for _, o := range objects {
			good := a.object(o.Key)
			flipped := slices.Clone(good)
			flipped[len(good)/2] ^= 4
			for _, bad := range [][]byte{flipped, good[:len(good)/2]} {
				check(t, a.real.Put(t.Context(), o.Key, bad, bucket.Any))
				b := newHost(t, c)
				b.pause = time.Microsecond
				_, err := b.Pull(t.Context(), b.store, string(s.id), nil)
				wantError(t, err, snapshot.ErrDamaged, b.URL(), string(s.id), o.Key)
				if infos, _ := b.store.List(); len(infos) > 0 {
					t.Fatalf("a failed pull left %v", infos)
				}
			}
			check(t, a.real.Put(t.Context(), o.Key, good, bucket.Any))
		}

		check(t, a.real.Remove(t.Context(), objects[0].Key))
		b := newHost(t, c)
		_, err := b.Link(t.Context(), b.store, string(s.id))
		check(t, err)
		wantError(t, b.read(s), snapshot.ErrDamaged, b.URL(), string(s.id), objects[0].Key, "no such object")
		a.push(s)
		b.pull(s)
	})
}

func TestEveryRequestMayFailOnce(t *testing.T) {
	c := newPlace(t)
	a, b := newHost(t, c), newHost(t, c)
	for _, h := range []*host{a, b} {
		var fail sync.Map
		h.pause = time.Microsecond
		h.intercept(func(_ context.Context, op, key string, do func() error) error {
			// The request is made, and every other answer is lost.
			err := do()
			if _, failed := fail.LoadAndDelete(op + key); failed {
				return err
			}
			fail.Store(op+key, true)
			return errors.New("connection reset")
		})
	}
	s := a.first(mib)
	a.push(s)
	b.pull(s)
	a.publishNew("box", s)
	lease, _, err := b.Acquire(t.Context(), Claim{Name: "box"})
	check(t, err)
	check(t, lease.Release(t.Context()))
}

func TestStalledRemoteGivesAnError(t *testing.T) {
	c := newPlace(t)
	c.Timeout = 10 * time.Millisecond
	a := newHost(t, c)
	a.intercept(func(ctx context.Context, _, _ string, _ func() error) error { <-ctx.Done(); return ctx.Err() })
	wantError(t, a.Push(t.Context(), a.store, a.first(page).id, nil), nil, a.URL(), "gave up after 5 attempts", "no answer within 10ms")
}

func TestPushThatIsCutOffShowsNothingOrAll(t *testing.T) {
	source := newHost(t, newPlace(t))
	s := source.commit(source.first(mib/4), 0, noise(page))
	for cutAt := int64(1); ; cutAt++ {
		c := newPlace(t)
		a, b := newHost(t, c), newHost(t, c)
		var writes atomic.Int64
		a.intercept(func(_ context.Context, op, _ string, do func() error) error {
			if op == "put" && writes.Add(1) >= cutAt {
				return bucket.ErrRefused
			}
			return do()
		})
		pushErr := a.Push(t.Context(), source.store, s.id, nil)
		if infos, _ := b.List(t.Context()); len(infos) > 0 || pushErr == nil {
			b.pull(s)
		}
		if pushErr == nil {
			break
		}
		check(t, b.Push(t.Context(), source.store, s.id, nil))
		b.gc()
		b.pull(s)
	}
}

func TestFiles(t *testing.T) {
	plainAndEncrypted(t, func(t *testing.T, c Config) {
		a, b := newHost(t, c), newHost(t, c)
		from := Provenance{Sandbox: "research", Checkpoint: "plan"}
		for _, size := range []int{0, objectSize + 1, 4096} {
			content := noise(size)
			_, err := a.PutFile(t.Context(), "out.md", bytes.NewReader(content), from)
			check(t, err)
			b.gc()
			var got bytes.Buffer
			f, err := b.GetFile(t.Context(), "out.md", &got)
			if check(t, err); !bytes.Equal(got.Bytes(), content) || f.Size != int64(size) || f.Provenance.Sandbox != "research" {
				t.Errorf("%d bytes came back as %d: %+v", size, got.Len(), f)
			}
		}
		left := a.objects(dataFolder)
		if len(left) != 1 {
			t.Fatalf("gc left %v", left)
		}
		b.pause = time.Microsecond
		check(t, a.real.Put(t.Context(), left[0].Key, a.object(fileFolder+"/out.md"), bucket.Any))
		var got bytes.Buffer
		_, err := b.GetFile(t.Context(), "out.md", &got)
		if wantError(t, err, snapshot.ErrDamaged, "out.md"); got.Len() > 0 {
			t.Error("damaged content was handed out")
		}
		check(t, b.RemoveFile(t.Context(), "out.md"))
		_, err = b.GetFile(t.Context(), "out.md", &got)
		wantError(t, err, ErrNotFound)
		_, err = a.PutFile(t.Context(), "../torpor.json", &got, from)
		wantError(t, err, nil, "bad name")
	})
}

func TestConfig(t *testing.T) {
	for url, want := range map[string]string{
		" S3://bucket/a//b/ ": "s3://bucket/a/b", "s3://bucket": "s3://bucket", "file:///a/../b%20c": "file:///b%20c",
		"": "", "/dir": "", "file://dir": "", "s3:///x": "", "s3://u:p@bucket": "", "s3://bucket?x": "", "http://bucket": "",
	} {
		r, err := Open(Config{URL: url, Endpoint: "http://127.0.0.1:1"})
		if (err == nil) != (want != "") || err == nil && r.URL() != want {
			t.Errorf("Open(%q) = %v, %v; want %q", url, r, err, want)
		}
	}
	for _, c := range []Config{{URL: "s3://u:se/cret@bucket"}, {URL: "s3://bucket", Endpoint: "http://u:secret@127.0.0.1:1/x"}} {
		if _, err := Open(c); err == nil || strings.Contains(err.Error(), "cret") {
			t.Errorf("with a password in %+v: %v", c, err)
		}
	}
	file := filepath.Join(t.TempDir(), "key")
	t.Setenv("VMMCTL_REMOTE_KEY", "")
	t.Setenv("VMMCTL_REMOTE_KEY_FILE", file)
	check(t, os.WriteFile(file, fmt.Appendf(nil, "\ufeff%s\r\n", testKey), 0o600))
	if c, err := FromEnv("file:///x"); err != nil || !bytes.Equal(c.Key, testKey) {
		t.Errorf("the key is %q, %v", c.Key, err)
	}
	check(t, os.WriteFile(file, []byte("\n"), 0o600))
	_, err := FromEnv("file:///x")
	wantError(t, err, nil, "has 0 bytes")
}

func FuzzTOC(f *testing.F) {
	s := &segment{nodes: 1}
	s.add(7, 100)
	s.add(0, 65546)
	f.Add(s.encodeTOC())
	f.Fuzz(func(t *testing.T, b []byte) {
		var s, again segment
		if s.parseTOC(b) != nil {
			return
		}
		if err := again.parseTOC(s.encodeTOC()); err != nil || !slices.Equal(s.entries, again.entries) {
			t.Errorf("%v became %v, %v", s.entries, again.entries, err)
		}
	})
}

func FuzzSealed(f *testing.F) {
	vaults := []*vault{{}, {testKey, []byte("salt")}}
	for _, v := range vaults {
		f.Add(v.seal("key", []byte("body")))
	}
	f.Fuzz(func(t *testing.T, sealed []byte) {
		for _, v := range vaults {
			if body, err := v.open("key", slices.Clone(sealed)); err == nil && string(body) != "body" {
				t.Errorf("%q was accepted", body)
			}
		}
	})
}

func TestFullRemoteIsNamed(t *testing.T) {
	h := newHost(t, newPlace(t))
	s := h.first(page)
	for _, interrupted := range []bool{false, true} {
		ctx, cancel := context.WithCancel(t.Context())
		tries := 0
		h.pause = time.Microsecond
		h.intercept(func(_ context.Context, op, key string, do func() error) error {
			if op != "put" || !strings.HasPrefix(key, dataFolder) {
				return do()
			}
			if tries++; interrupted && tries == 2 {
				cancel()
			}
			return syscall.ENOSPC
		})
		wantError(t, h.Push(ctx, h.store, s.id, nil), nil, "no space left", string(s.id))
		cancel()
	}
	h.intercept(nil)
	if listed, err := h.List(t.Context()); err != nil || len(listed) > 0 {
		t.Errorf("the remote lists %v, %v", listed, err)
	}
	h.push(s)
}
