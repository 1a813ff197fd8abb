package suite

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"os"
	"runtime"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/bench/internal/console"
	"github.com/torpor/torpor/bench/internal/peer"
	"github.com/torpor/torpor/bench/internal/report"
	"github.com/torpor/torpor/sandbox"
	"github.com/torpor/torpor/template/rootfs"
	"github.com/torpor/torpor/vmm/probe"
)

// The addresses that Torpor gives a guest and its gateway. Firecracker's guest gets the same.
const guestAddress, gatewayAddress = "10.0.2.15", "10.0.2.2"

// An ioGuest is a Linux guest, of any VMM, with a disk and a way to copy files.
type ioGuest struct {
	name            string
	shell           func(line string)
	copyIn, copyOut func()
	// url serves the data to the guest. It is empty if the guest has no network.
	url string
}

func linuxIO(r *run) {
	size := sized(r, 8, 1)
	content := make([]byte, size*mib)
	probe.Pattern(content, 0, 1)
	check(os.WriteFile(r.path("in"), content, 0o600))
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		http.ServeContent(w, request, "data", time.Time{}, bytes.NewReader(content))
	})}
	defer server.Close()

	guests := []ioGuest{r.torporIOGuest(server)}
	if program, ok := r.install("Firecracker", r.Firecracker); ok {
		guest, done := r.firecrackerIOGuest(program, server, int64(len(content)))
		defer done()
		guests = append(guests, guest)
	}
	for _, g := range guests {
		g.copyIn()
		g.shell("mv " + console.Copy + " " + console.Data)
	}
	// compare returns Torpor's rate over Firecracker's, or infinity if there is no such side.
	compare := func(name string, guests []ioGuest, before string, move func(ioGuest)) float64 {
		var sides []side
		for i, g := range guests {
			sides = append(sides, side{name: fmt.Sprintf("%s, %d MiB: %s", name, size, g.name), unit: "MiB/s", peer: i > 0, take: func() report.Sample {
				g.shell(before)
				return report.Sample{Value: float64(size) / timed(func() { move(g) }).Value * 1000}
			}})
		}
		if series := r.interleave(r.linuxRounds(5), sides...); len(series) > 1 {
			return series[0].P50 / series[1].P50
		}
		return math.Inf(1)
	}
	judge := func(name string, ratio float64) {
		if !math.IsInf(ratio, 0) {
			r.atLeast(name+", Torpor's rate over Firecracker's", ratio, 1, "×")
		}
	}
	shell := func(line string) func(ioGuest) { return func(g ioGuest) { g.shell(line) } }
	const clean = "rm -f " + console.Copy + "; sync"
	judge("the disk, worse direction", min(
		compare("disk: write and sync", guests, clean, shell(fmt.Sprintf("dd if=/dev/zero of=%s bs=1048576 count=%d 2>/dev/null && sync", console.Copy, size))),
		compare("disk: read past the guest's cache", guests, "sync; echo 1 >/proc/sys/vm/drop_caches; true", shell("dd if="+console.Data+" of=/dev/null bs=1048576 2>/dev/null"))))
	judge("a copy, worse direction", min(
		compare("copy into the guest", guests, clean, func(g ioGuest) { g.copyIn() }),
		compare("copy out of the guest", guests, "cat "+console.Data+" >/dev/null", func(g ioGuest) { g.copyOut() })))
	if guests[len(guests)-1].url == "" {
		guests = guests[:1]
	}
	judge("a download", compare("download", guests, "true", func(g ioGuest) { g.shell("wget -O /dev/null " + g.url) }))
}

func (r *run) torporIOGuest(server *http.Server) ioGuest {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go server.Serve(listener)
	port := listener.Addr().(*net.TCPAddr).Port
	s := must(r.home.Create(r.ctx, sandbox.Options{Template: r.linuxTemplate().Name, Egress: []string{fmt.Sprint("host:", port)}}))
	r.tell(s, "mkdir /bench")
	return ioGuest{
		name: "Torpor", url: fmt.Sprintf("http://%s:%d/", gatewayAddress, port),
		shell:   func(line string) { must(s.Output(r.ctx, "sh", "-c", line)) },
		copyIn:  func() { r.vmmctl("cp", r.path("in"), s.Name()+":"+console.Copy) },
		copyOut: func() { r.vmmctl("cp", s.Name()+":"+console.Data, r.path("out")) },
	}
}

// firecrackerIOGuest boots a guest that lives until done is called.
func (r *run) firecrackerIOGuest(program peer.Program, server *http.Server, size int64) (_ ioGuest, done func()) {
	guest := r.peerGuest("virtio_mmio", "virtio_blk", "vmw_vsock_virtio_transport", "ext4", "virtio_net")
	guest.Disk = r.path("disk")
	disk := must(os.Create(guest.Disk))
	check(errors.Join(rootfs.FormatDisk(r.ctx, disk, gib), disk.Close()))

	var vm *peer.FirecrackerVM
	booted, finished := make(chan error), make(chan struct{})
	go func() {
		runtime.LockOSThread() // for good: the namespace is this thread's, and so is Firecracker's life
		if err := guard(func() { guest.Tap = privateNetwork(server) }); err != nil {
			r.notef("Firecracker's network was left out: %v.", err)
		}
		booted <- guard(func() { vm = must(peer.Firecracker{Program: program, Dir: r.path("firecracker")}.Boot(r.ctx, guest)) })
		<-finished
	}()
	if err := <-booted; err != nil {
		close(finished)
		check(err)
	}
	r.settlePeer("Firecracker", startWatch(), vm.Process)
	g := ioGuest{
		name:    "Firecracker",
		shell:   func(line string) { check(vm.Shell(line)) },
		copyIn:  func() { check(vm.CopyIn(r.path("in"))) },
		copyOut: func() { check(vm.CopyOut(r.path("out"), size)) },
	}
	if guest.Tap != "" {
		g.shell("ip addr add " + guestAddress + "/24 dev eth0 && ip link set dev eth0 up")
		g.url = "http://" + gatewayAddress + "/"
	}
	return g, func() { vm.Close(); close(finished) }
}

// privateNetwork moves the calling thread to a network namespace that has nothing but the server, on its
// loopback device at the gateway's address, and a tap device for the guest. It returns the tap's name.
func privateNetwork(server *http.Server) string {
	check(unix.Unshare(unix.CLONE_NEWNET))
	tap := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: "guest"}, Mode: netlink.TUNTAP_MODE_TAP}
	loopback := must(netlink.LinkByName("lo"))
	check(netlink.LinkAdd(tap))
	check(errors.Join(netlink.LinkSetUp(tap), netlink.LinkSetUp(loopback), netlink.AddrAdd(loopback, must(netlink.ParseAddr(gatewayAddress+"/32")))))
	check(netlink.RouteAdd(&netlink.Route{LinkIndex: tap.Index, Scope: netlink.SCOPE_LINK, Dst: netlink.NewIPNet(net.ParseIP(guestAddress))}))
	go server.Serve(must(net.Listen("tcp4", gatewayAddress+":80")))
	return tap.Name
}
