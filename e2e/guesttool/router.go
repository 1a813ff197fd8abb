package main

import (
	"errors"
	"net"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func init() {
	// behind-router MTU COMMAND... makes the guest a router, as a container engine would, and runs one of
	// these commands beyond a link of that MTU. The guest's address moves there, which spares a NAT.
	commands["behind-router"] = func(args []string) error {
		guest, router := netlink.NewIPNet(net.IP{10, 0, 2, 15}), netlink.NewIPNet(net.IP{192, 168, 9, 1})
		gateway, gatewayMAC := net.IP{10, 0, 2, 2}, net.HardwareAddr{2, 0x54, 0x50, 0, 0, 1}
		runtime.LockOSThread()
		outer, err := netlink.NewHandle(unix.NETLINK_ROUTE)
		if err != nil {
			return err
		}
		eth, err := outer.LinkByName("eth0")
		if err != nil {
			return err
		}
		near := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "near", MTU: number(args[0])}, PeerName: "far", PeerNamespace: netlink.NsPid(unix.Gettid())}
		if err := errors.Join(os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0), unix.Unshare(unix.CLONE_NEWNET), outer.LinkAdd(near)); err != nil {
			return err
		}
		far, err := netlink.LinkByName("far")
		if err != nil {
			return err
		}
		onLink := func(link netlink.Link, to *net.IPNet) *netlink.Route {
			return &netlink.Route{LinkIndex: link.Attrs().Index, Scope: netlink.SCOPE_LINK, Dst: to}
		}
		if err := errors.Join(
			outer.AddrDel(eth, &netlink.Addr{IPNet: &net.IPNet{IP: guest.IP, Mask: net.CIDRMask(24, 32)}}),
			outer.RouteAdd(onLink(eth, netlink.NewIPNet(gateway))),
			outer.NeighSet(&netlink.Neigh{LinkIndex: eth.Attrs().Index, State: netlink.NUD_PERMANENT, IP: gateway, HardwareAddr: gatewayMAC}),
			outer.AddrAdd(near, &netlink.Addr{IPNet: router}), outer.LinkSetUp(near), outer.RouteAdd(onLink(near, guest)),
			netlink.AddrAdd(far, &netlink.Addr{IPNet: guest}), netlink.LinkSetUp(far), netlink.RouteAdd(onLink(far, router)),
			netlink.RouteAdd(&netlink.Route{Gw: router.IP}),
		); err != nil {
			return err
		}
		return unix.Exec("/proc/self/exe", append(os.Args[:1], args[1:]...), os.Environ())
	}
}
