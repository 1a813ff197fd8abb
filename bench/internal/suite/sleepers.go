package suite

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/torpor/torpor/bench/internal/peer"
	"github.com/torpor/torpor/bench/internal/report"
	"github.com/torpor/torpor/internal/vm/client"
	"github.com/torpor/torpor/internal/vm/proto"
	"github.com/torpor/torpor/sandbox"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/template"
	"github.com/torpor/torpor/vmm/probe"
)

// A torporSleeper is a sandbox that is driven through vmmctl.
type torporSleeper struct {
	user
	sandbox string
	// asked is the paging that a wake asks for, and paging the one that the last used.
	asked, paging sandbox.Paging
	wrote         []report.Sample // by each wake
}

// buildProbe makes the snapshot "set-up" of a guest that is ready for the workload.
func (u user) buildProbe(w workload) {
	args := []string{"template", "build", "probe", "--probe", "--json", "--memory", fmt.Sprint(w.ram/mib, "M")}
	for _, command := range w.setUp {
		args = append(args, "--run", command)
	}
	var built template.Info
	output, _ := u.vmmctl(args...)
	check(json.Unmarshal(output, &built))

	store := must(snapshot.Open(filepath.Join(u.home, "store")))
	image := must(store.Load(built.Snapshot))
	defer image.Close()
	child := must(store.Begin(u.ctx, image.ID))
	defer child.Close()
	check(child.WriteAt(proto.SpaceRAM, w.trace, probe.TraceAddr))
	must(child.Commit(snapshot.Meta{State: image.State, Tag: "set-up"}))
	check(exec.CommandContext(u.ctx, "chown", "-R", "--reference", u.home, u.home).Run())
}

func (u user) startSleeper(name string) *torporSleeper {
	u.vmmctl("restore", "set-up", "--name", name)
	return &torporSleeper{user: u, sandbox: name, asked: sandbox.PagingAuto}
}

func (s *torporSleeper) folder() string { return s.home }

func (s *torporSleeper) dir() client.Dir {
	return client.Dir(filepath.Join(s.home, "sandboxes", s.sandbox))
}

// wake is timed until vmmctl has exited. It notes what vmmctl and the VM's process had written by then.
func (s *torporSleeper) wake(w *watch) {
	var woke struct {
		Paging sandbox.Paging
		Phases []sandbox.Phase
	}
	output, used := s.vmmctl("resume", "--json", "--paging", string(s.asked), s.sandbox)
	check(json.Unmarshal(output, &woke))
	w.phaseAround("caller", woke.Phases)

	const blockSize = 512
	written := float64(used.Oublock*blockSize) + procNumber(fmt.Sprintf("/proc/%d/io", must(s.dir().Status()).PID), "write_bytes")
	s.paging, s.wrote = woke.Paging, append(s.wrote, report.Sample{Value: written / mib})
}

func (s *torporSleeper) exec(command string) string {
	output, _ := s.vmmctl(append([]string{"exec", s.sandbox, "--"}, strings.Fields(command)...)...)
	return strings.TrimSpace(string(output))
}

func (s *torporSleeper) suspend(w *watch) {
	s.vmmctl("suspend", s.sandbox)
	w.phase("suspend")
}

// undoWake leaves the sandbox asleep in the snapshot that it woke from.
func (s *torporSleeper) undoWake() {
	check(s.dir().Kill(s.ctx))
	check(s.dir().DropDisk())
}

// kill ends the process that a failed step may have left.
func (s *torporSleeper) kill() { _ = s.dir().Kill(context.WithoutCancel(s.ctx)) }

// A firecrackerSleeper takes its turns by Firecracker's diff snapshots.
type firecrackerSleeper struct {
	peer.Firecracker
	ctx context.Context
	ram int64
	vm  *peer.FirecrackerVM // nil while it sleeps
}

func (r *run) probeGuest(ram int64) peer.Guest {
	check(os.WriteFile(r.path("probe.elf"), probe.Kernel(), 0o600))
	return peer.Guest{Kernel: r.path("probe.elf"), Memory: ram}
}

func (r *run) bootSleeper(program peer.Program, name string, w workload) *firecrackerSleeper {
	s := &firecrackerSleeper{Firecracker: peer.Firecracker{Program: program, Dir: r.path(name)}, ctx: r.ctx, ram: w.ram}
	s.vm = must(s.Boot(r.ctx, r.probeGuest(w.ram)))
	for _, command := range w.setUp {
		s.exec(command)
	}
	s.suspend(startWatch())
	check(s.WriteRAM(w.trace, probe.TraceAddr))
	s.wake(startWatch())
	return s
}

func (s *firecrackerSleeper) folder() string { return s.Dir }

func (s *firecrackerSleeper) wake(w *watch) {
	s.vm = must(s.Restore(s.ctx, true, w.phase))
	must(s.vm.Probe(probe.Wake()))
	w.phase("guest")
}

func (s *firecrackerSleeper) exec(command string) string {
	return fmt.Sprint(must(s.vm.Probe(must(probe.Parse(strings.Fields(command), s.ram)))))
}

func (s *firecrackerSleeper) suspend(w *watch) {
	check(s.vm.Suspend(w.phase))
	s.close()
}

func (s *firecrackerSleeper) close() {
	if s.vm != nil {
		s.vm.Close()
		s.vm = nil
	}
}
