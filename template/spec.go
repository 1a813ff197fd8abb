// Package template describes templates. A template is a guest that was booted and set up once, from
// a kernel, a root filesystem and set-up commands, and then frozen. sandbox.Home.BuildTemplate makes one.
package template

import (
	"errors"
	"io"
	"time"

	"github.com/torpor/torpor/snapshot"
)

// The sizes of a Spec that names none.
const (
	DefaultMemory = 512 << 20
	DefaultDisk   = 8 << 30
)

// Spec says what a template is made of. Only Name is required.
type Spec struct {
	Name string
	// Rootfs is a folder or a tar archive, and Image an OCI reference, an OCI layout or a
	// "docker save" archive. With neither, the root filesystem is the u-root userland.
	Rootfs, Image string
	// Kernel is a bzImage or a vmlinux. If it is empty, one is found or fetched.
	Kernel string
	// Probe takes, in place of Linux, the tiny guest that tests and benchmarks use. It runs on any KVM.
	Probe bool

	CPUs int
	// Memory and Disk are in bytes, and are rounded up to whole MiB. Both cost only what is used.
	Memory, Disk int64
	// Baseline limits the CPU's features to "x86-64-v2" or "x86-64-v3", so that snapshots can move
	// between unlike hosts of one vendor. Empty means all that this host has.
	Baseline string

	// Run are shell commands, run in order as root. A process that one leaves behind is part of the template.
	Run []string
	// Egress is what those commands may reach, as in sandbox.Options.
	Egress []string
	// Output receives what they print.
	Output io.Writer
}

// ErrNotFound reports that no template has the given name.
var ErrNotFound = errors.New("no such template")

// Info describes a template.
type Info struct {
	Name     string      `json:"name"`
	Snapshot snapshot.ID `json:"snapshot"`
	Created  time.Time   `json:"created"`
	// Source names the root filesystem, and Kernel is the kernel's release.
	Source   string `json:"source"`
	Kernel   string `json:"kernel,omitempty"`
	CPUs     int    `json:"cpus"`
	Memory   int64  `json:"memory"`
	Disk     int64  `json:"disk"`
	Baseline string `json:"baseline,omitempty"`
	Probe    bool   `json:"probe,omitempty"`
}
