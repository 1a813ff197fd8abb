package suite

import (
	"path/filepath"
	"strings"

	"github.com/torpor/torpor/bench/internal/peer"
	"github.com/torpor/torpor/bench/internal/report"
	"github.com/torpor/torpor/sandbox"
	"github.com/torpor/torpor/vmm/probe"
)

// install returns a peer's program, or notes that there is none.
func (r *run) install(name, path string) (_ peer.Program, ok bool) {
	if path == "" {
		r.notef("%s was left out, as its path was not given.", name)
		return peer.Program{}, false
	}
	program := must(peer.Install(r.ctx, path, r.path("bin-"+filepath.Base(path))))
	r.notef("Peer: %s.", program.Version)
	return program, true
}

func (r *run) bare(name string, program peer.Program) side {
	return theirs(name+", bare start-up", func() report.Sample { return timed(func() { check(program.StartBare(r.ctx)) }) })
}

// peerRestore is timed until use has had its answer.
func peerRestore(name string, restore func(*watch) (_ *peer.Process, end func()), use func(*peer.Process)) side {
	return theirs(name, func() report.Sample {
		w := startWatch()
		process, end := restore(w)
		defer end()
		use(process)
		w.phase("guest")
		return w.Sample
	})
}

func (r *run) firecrackerRestore(f peer.Firecracker, use func(*peer.Process)) side {
	return peerRestore("Firecracker", func(w *watch) (*peer.Process, func()) {
		vm := must(f.Restore(r.ctx, false, w.phase))
		return vm.Process, vm.Close
	}, use)
}

func probeAgainstFirecracker(r *run) {
	program, ok := r.install("Firecracker", r.Firecracker)
	if !ok {
		return
	}
	ram := sized[int64](r, 256*mib, 16*mib)
	guest := r.scatteredGuest(ram)
	t := r.probeTemplate(ram, guest.setUp()...)
	id := r.snapshotAfter(t, guest.change()...)

	f := peer.Firecracker{Program: program, Dir: r.path("firecracker")}
	vm := must(f.Boot(r.ctx, r.probeGuest(ram)))
	defer vm.Close()
	ask := func(command string) uint64 { return must(vm.Probe(must(probe.Parse(strings.Fields(command), ram)))) }
	for _, command := range append(guest.setUp(), guest.change()...) {
		ask(command)
	}
	check(vm.Snapshot(false))
	// Firecracker has no port on which the guest can idle, so it spins unless it is paused.
	check(vm.Pause())

	torpor := r.vmProcess("Torpor", id, sandbox.PagingMmap)
	firecracker := r.firecrackerRestore(f, func(p *peer.Process) { must(p.Probe(probe.Wake())) })
	warm := r.race(100, torpor, firecracker, r.cli("Torpor, through vmmctl", id, sandbox.PagingMmap))
	r.atMost("`vmmctl restore` over Firecracker's", warm[2].P50/warm[1].P50, 0.9, "×")
	r.race(10, torpor.cold(r.home.Dir()), firecracker.cold(f.Dir))
	r.race(20, r.bareCLI(), r.bare("Firecracker", program))

	ourGuest, ourPause := r.busySandbox("incremental snapshot, gap: Torpor", r.create(t))
	theirGuest := &busyGuest{area: r.busyArea(), ask: ask}
	pauses := r.race(15, ourPause, theirs("incremental snapshot, gap: Firecracker", func() report.Sample {
		check(vm.Resume())
		defer func() { check(vm.Pause()) }()
		return theirGuest.gapDuring(func() { check(vm.Snapshot(true)) })
	}))
	r.add(ours("incremental snapshot, pause as the host times it: Torpor", nil), ourGuest.paused[1:]...)
	whole := r.add(ours("incremental snapshot, whole: Torpor", nil), ourGuest.whole[1:]...)
	theirWhole := r.add(theirs("incremental snapshot, whole: Firecracker", nil), theirGuest.whole[1:]...)
	r.atMost("a whole incremental snapshot, Torpor over Firecracker", whole.P50/theirWhole.P50, 1, "×")
	r.atLeast("gap of an incremental snapshot, Firecracker over Torpor", pauses[1].P50/pauses[0].P50, 3, "×")
}
