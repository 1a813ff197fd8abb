//go:build kvm && cluster

package hosts

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/probe"
	"github.com/torpor/torpor/internal/s3test"
	"github.com/torpor/torpor/sandbox"
	"github.com/torpor/torpor/snapshot/remote"
)

func startServer(t testing.TB) *s3test.Server {
	server, err := s3test.Start(t.Context())
	check(t, err)
	t.Cleanup(server.Close)
	return server
}

func connect(t testing.TB, server *s3test.Server, prefix string, delay time.Duration) (remote.Config, *s3test.Link) {
	link := server.Link(delay)
	t.Cleanup(link.Close)
	return remote.Config{
		URL: "s3://" + s3test.Bucket + "/" + prefix, Endpoint: link.Endpoint, AccessKey: s3test.AccessKey, SecretKey: s3test.SecretKey,
	}, link
}

func TestClusterOfTwoHosts(t *testing.T) {
	server := startServer(t)
	s3 := func(t *testing.T) func() (remote.Config, func(bool)) {
		prefix := rand.Text()
		return func() (remote.Config, func(bool)) {
			config, link := connect(t, server, prefix, 0)
			return config, link.Cut.Store
		}
	}
	for name, test := range map[string]func(*testing.T, place){
		"move": testMove, "race": testRace, "cut off": testCutOff, "remote is down": testRemoteIsDown,
	} {
		t.Run(name, func(t *testing.T) { test(t, s3) })
	}
}

// BenchmarkRemoteWake times a probe guest with 1 GiB of incompressible RAM in use, from an empty
// home until it has touched 1,024 pages, each in a different frame, and answered. Each request
// to the S3 server takes 20 ms longer.
func BenchmarkRemoteWake(b *testing.B) {
	const (
		used, touched, changed = 1 << 18, 1024, 1024 // pages
		delay                  = 20 * time.Millisecond
	)
	ctx, server := b.Context(), startServer(b)
	config, link := connect(b, server, "bench", delay)
	source := newHost(b, config)
	s := source.box(1024*mib + 64*mib)
	ask(b, s, "fill %d %d 1", probe.FirstPage, used)
	var pages []string
	for i := range touched {
		// An odd stride visits the frames out of order. A quarter of the pages are written.
		pages = append(pages, fmt.Sprint(probe.FirstPage+i*389%touched*(used/touched), []string{"w", "", "", ""}[i%4]))
	}
	ask(b, s, "working-set %s", strings.Join(pages, " "))
	// One sleep teaches the sandbox its working set.
	_, err := s.Suspend(ctx)
	check(b, err)
	_, err = s.Resume(ctx, sandbox.WakeOptions{Paging: sandbox.PagingUffd})
	check(b, err)

	push := func() (id string, sent int64, took time.Duration) {
		taken, err := s.Snapshot(ctx, "")
		check(b, err)
		before, began := link.Sent.Load(), time.Now()
		check(b, source.remote().Push(ctx, source.Store(), taken.ID, nil))
		return string(taken.ID), link.Sent.Load() - before, time.Since(began)
	}
	id, size, firstPush := push()
	want := sum(b, s)
	ask(b, s, "fill %d %d 2", probe.FirstPage+used/2, changed)
	_, resent, secondPush := push()
	source.clear()

	var lazy, pulled []time.Duration
	var fetched int64
	for b.Loop() {
		config, link := connect(b, server, "bench", delay)
		h, began := newHost(b, config), time.Now()
		s, err := h.RestoreFrom(ctx, config.URL, id, sandbox.Options{})
		check(b, err)
		lazy, fetched = append(lazy, time.Since(began)), max(fetched, link.Received.Load())
		wantSum(b, s, want)
		h.clear()

		h, began = newHost(b, config), time.Now()
		_, err = h.remote().Pull(ctx, h.Store(), id, nil)
		check(b, err)
		s, err = h.Restore(ctx, id, sandbox.Options{})
		check(b, err)
		pulled = append(pulled, time.Since(began))
		wantSum(b, s, want)
		h.clear()
	}
	median := func(d []time.Duration) float64 { slices.Sort(d); return d[len(d)/2].Seconds() }
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(lazy), "s-restore-from")
	b.ReportMetric(median(pulled), "s-pull-then-restore")
	b.ReportMetric(median(pulled)/median(lazy), "times-sooner")
	b.ReportMetric(100*float64(fetched)/float64(size), "%-fetched")
	b.ReportMetric(firstPush.Seconds(), "s-first-push")
	b.ReportMetric(secondPush.Seconds(), "s-second-push")
	b.ReportMetric(float64(resent)/mib, "MiB-sent-for-4-MiB")
}
