package suite

import (
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/bench/internal/console"
	"github.com/torpor/torpor/bench/internal/peer"
	"github.com/torpor/torpor/bench/internal/report"
	"github.com/torpor/torpor/sandbox/keeperctl"
	"github.com/torpor/torpor/template"
	"github.com/torpor/torpor/template/kernel"
)

// linuxRAM is that of every Linux guest, Torpor's and the peers'.
const linuxRAM = 256 * mib

func (r *run) linuxTemplate() template.Info {
	t := must(r.home.BuildTemplate(r.ctx, template.Spec{Name: "linux", Memory: linuxRAM}))
	r.notef("Guest: Linux %s, 1 vCPU, %d MiB, the u-root userland.", t.Kernel, linuxRAM/mib)
	return t
}

// peerGuest has the kernel and the userland of Torpor's guest, these drivers, and an init that listens on the serial port.
func (r *run) peerGuest(drivers ...string) peer.Guest {
	guest := peer.Guest{Kernel: r.path("vmlinux"), Initrd: r.path("initrd"), Memory: linuxRAM}
	k := must(kernel.Find(r.ctx, "", nil))
	check(os.WriteFile(guest.Kernel, must(k.Image()), 0o600))
	userland := must(os.ReadFile(r.Prefix.Userland()))
	boot := kernel.BareInitramfs(must(os.ReadFile(filepath.Join(string(r.Prefix), "bench", "serialinit"))), must(k.Drivers(drivers, nil)))
	check(os.WriteFile(guest.Initrd, slices.Concat(userland, make([]byte, -len(userland)&3), boot), 0o600))
	return guest
}

// peerSnapshot is a peer with a snapshot of a guest that has run the command once, as Torpor's has.
type peerSnapshot struct {
	side
	dir string
	// lead is how many times quicker Torpor is to be, or 0 if there is no target.
	lead float64
}

func (r *run) qemuSnapshot(name string, q peer.QEMU, lead float64) peerSnapshot {
	w := startWatch()
	vm := must(q.Boot(r.ctx))
	defer vm.Close()
	r.settlePeer(name, w, vm.Process)
	check(q.Snapshot(vm))
	restore := func(w *watch) (*peer.Process, func()) {
		vm := must(q.Restore(r.ctx, w.phase))
		return vm.Process, vm.Close
	}
	return peerSnapshot{dir: q.Dir, lead: lead, side: peerRestore(name, restore, runTrue)}
}

func runTrue(p *peer.Process) { check(p.Exec()) }

func (r *run) firecrackerSnapshot(f peer.Firecracker, guest peer.Guest) peerSnapshot {
	w := startWatch()
	vm := must(f.Boot(r.ctx, guest))
	defer vm.Close()
	r.settlePeer("Firecracker", w, vm.Process)
	check(vm.Snapshot(false))
	return peerSnapshot{dir: f.Dir, lead: 2, side: r.firecrackerRestore(f, runTrue)}
}

// cloudHypervisorSnapshot returns a side for each of its two ways to restore.
func (r *run) cloudHypervisorSnapshot(c peer.CloudHypervisor, guest peer.Guest) []peerSnapshot {
	w := startWatch()
	vm := must(c.Boot(r.ctx, guest))
	defer vm.Close()
	r.settlePeer("Cloud Hypervisor", w, vm.Process)
	check(c.Snapshot(vm))
	restore := func(name string, onDemand bool) peerSnapshot {
		return peerSnapshot{dir: c.Dir, side: peerRestore(name, func(w *watch) (*peer.Process, func()) {
			vm := must(c.Restore(r.ctx, onDemand, w.phase))
			return vm.Process, vm.Close
		}, runTrue)}
	}
	return []peerSnapshot{restore("Cloud Hypervisor, copying RAM", false), restore("Cloud Hypervisor, on demand", true)}
}

func (r *run) settlePeer(name string, w *watch, p *peer.Process) {
	check(p.Await(console.Up))
	w.phase("boot")
	r.notef("%s booted in %.1f s.", name, w.Value/1000)
	check(p.Exec())
}

func linuxAgainstPeers(r *run) {
	s := r.create(r.linuxTemplate())
	r.tell(s, "true")
	must(s.Suspend(r.ctx))
	// The sandbox goes back to sleep each time, so every wake is a snapshot's first.
	turn := func(name string, before func()) side {
		return ours(name, func() report.Sample {
			before()
			defer func() { must(s.Suspend(r.ctx)) }()
			return timed(func() { r.vmmctl("exec", s.Name(), "--", "true") })
		})
	}
	alone := turn("vmmctl exec, which starts the keeper too", r.stopKeeper)
	kept := turn("vmmctl exec, with the keeper running", func() { check(keeperctl.Sync(r.ctx, r.home.Dir(), r.Prefix.Keeper(), s.Name(), true)) })

	var rivals []peerSnapshot
	guest, bare := r.peerGuest(), []side{r.bareCLI()}
	if program, ok := r.install("QEMU", r.QEMU); ok {
		bare = append(bare, r.bare("QEMU", program))
		rivals = append(rivals, r.qemuSnapshot("QEMU q35", peer.QEMU{Program: program, Dir: r.path("q35"), Guest: guest}, 7),
			r.qemuSnapshot("QEMU microvm", peer.QEMU{Program: program, Dir: r.path("microvm"), Guest: guest, MicroVM: true}, 0))
	}
	if program, ok := r.install("Firecracker", r.Firecracker); ok {
		bare = append(bare, r.bare("Firecracker", program))
		rivals = append(rivals, r.firecrackerSnapshot(peer.Firecracker{Program: program, Dir: r.path("firecracker")}, guest))
	}
	if program, ok := r.install("Cloud Hypervisor", r.CloudHypervisor); ok {
		rivals = append(rivals, r.cloudHypervisorSnapshot(peer.CloudHypervisor{Program: program, Dir: r.path("cloud-hypervisor")}, guest)...)
	}
	warm, cold := []side{alone, kept}, []side{alone.cold(r.home.Dir())}
	for _, rival := range rivals {
		warm, cold = append(warm, rival.side), append(cold, rival.cold(rival.dir))
	}
	series := r.race(r.linuxRounds(9), warm...)
	for i, rival := range rivals {
		if rival.lead > 0 {
			r.atLeast("a command in a sleeping sandbox, "+rival.name+" over `vmmctl exec`", series[2+i].P50/series[0].P50, rival.lead, "×")
		}
	}
	r.interleave(r.linuxRounds(3), cold...)
	r.race(r.linuxRounds(5), bare...)
}

// stopKeeper ends the home's keeper, if it has yet to leave by itself.
func (r *run) stopKeeper() {
	pid := must(keeperctl.PID(r.ctx, r.home.Dir()))
	if pid == 0 {
		return
	}
	process := must(unix.PidfdOpen(pid, 0)) // it stays for a while after it has answered
	defer unix.Close(process)
	check(unix.PidfdSendSignal(process, unix.SIGTERM, nil, 0))
	for {
		if _, err := unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, -1); err != unix.EINTR {
			check(err)
			return
		}
	}
}

// linuxRounds takes ten times as many rounds on hardware as the rig has time for.
func (r *run) linuxRounds(inRig int) int {
	if os.Getenv("TORPOR_LANE") == "rig" {
		return inRig
	}
	return 10 * inRig
}
