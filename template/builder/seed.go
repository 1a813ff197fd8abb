// Package builder makes a template's seed: the snapshot from which its guest first boots.
// For a recipe, that takes running its steps.
//
// This package is not a stable API.
package builder

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/devices/volume/mask"
	"github.com/torpor/torpor/internal/base/prefix"
	"github.com/torpor/torpor/internal/vm/proto"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/template"
	"github.com/torpor/torpor/template/kernel"
	"github.com/torpor/torpor/template/rootfs"
	"github.com/torpor/torpor/vmm"
	"github.com/torpor/torpor/vmm/probe"
)

// cmdline leaves auditing as it is, which is off. With audit=0 the kernel has no audit socket, and runs modprobe
// in search of one several times for each use of PAM, as by cron, su and sudo.
const cmdline = "console=ttyS0 quiet panic=-1 pci=off cryptomgr.notests swiotlb=noforce" +
	// An idle guest should have no timer to serve.
	" nowatchdog tsc=nowatchdog" +
	// A huge page turns one touched byte into 2 MiB of host memory.
	" transparent_hugepage=madvise" +
	// Zeroing each allocation writes pages that nothing else would, and each is then a clone's own.
	" init_on_alloc=0" +
	// Report free blocks from 64 KiB up, and not only those of 2 MiB.
	" page_reporting.page_reporting_order=4"

// Seed is a snapshot of a machine that has never run: a kernel, an initramfs and disks, with no RAM.
type Seed struct {
	// Info is the template to be. Its Snapshot is the seed's.
	Info template.Info
	// Defaults are how an OCI image wants its commands run, and Command is its ENTRYPOINT and CMD.
	template.Defaults
	Command []string
}

// Builder makes seeds.
type Builder struct {
	Store *snapshot.Store
	// Prefix is where Torpor is installed, and Scratch a folder for large temporary files.
	Prefix, Scratch string
	Progress        func(string)
	// Mask hides files of the host from a recipe's context.
	Mask mask.Mask
}

// Seed stores all that a guest needs to boot. The caller must hold off gc until it has recorded the result.
func (b Builder) Seed(ctx context.Context, spec template.Spec) (*Seed, error) {
	spec, err := spec.Complete()
	if err != nil {
		return nil, err
	}
	var source *rootfs.Source
	if spec.Rootfs != "" || spec.Image != "" {
		source = &rootfs.Source{Rootfs: spec.Rootfs, Image: spec.Image}
	}
	seed, _, err := b.seed(ctx, spec, source)
	if err == nil && spec.Entrypoint && len(seed.Command) == 0 {
		err = errNoEntrypoint
	}
	return seed, err
}

var errNoEntrypoint = errors.New("the image has neither an ENTRYPOINT nor a CMD to run as a service")

// seed stores source, or the u-root userland if that is nil. It also returns the rootfs.Config's ID.
func (b Builder) seed(ctx context.Context, spec template.Spec, source *rootfs.Source) (_ *Seed, sourceID string, err error) {
	if b.Progress == nil {
		b.Progress = func(string) {}
	}
	w, err := b.Store.Begin(ctx, "")
	if err != nil {
		return nil, "", err
	}
	defer func() { err = errors.Join(err, w.Close()) }()
	seed := &Seed{Info: describe(spec)}
	var config rootfs.Config
	if spec.Probe {
		seed.Info.Source = "probe"
		err = storeBytes(w, proto.SpaceKernel, probe.Kernel())
	} else {
		err = b.storeLinux(ctx, w, spec, source, &seed.Info, &config)
	}
	if err != nil {
		return nil, "", err
	}
	seed.Defaults, seed.Command = defaultsOf(config)
	seed.Info.Snapshot, err = commitSeed(w, spec)
	return seed, config.ID, err
}

func describe(spec template.Spec) template.Info {
	return template.Info{Name: spec.Name, CPUs: spec.CPUs, Memory: spec.Memory, Baseline: spec.Baseline, Probe: spec.Probe}
}

func defaultsOf(image rootfs.Config) (_ template.Defaults, command []string) {
	return template.Defaults{Env: image.Env, Dir: image.Dir, User: image.User}, slices.Concat(image.Entrypoint, image.Cmd)
}

func machineOf(spec template.Spec) proto.Spec {
	machine := proto.Spec{CPUs: spec.CPUs, Memory: spec.Memory, Baseline: spec.Baseline, Probe: spec.Probe}
	if !spec.Probe {
		machine.Cmdline = cmdline
	}
	return machine
}

// commitSeed commits a machine that has the shape of spec, and has not run.
func commitSeed(w *snapshot.Writer, spec template.Spec) (snapshot.ID, error) {
	state, err := proto.JoinState(proto.Header{Spec: machineOf(spec)}, nil)
	if err != nil {
		return "", err
	}
	info, err := w.Commit(snapshot.Meta{Unlisted: true, State: state})
	return info.ID, err
}

func (b Builder) storeLinux(ctx context.Context, w *snapshot.Writer, spec template.Spec, source *rootfs.Source, info *template.Info, config *rootfs.Config) error {
	uroot := source == nil
	k, err := kernel.Find(ctx, spec.Kernel, b.Progress)
	if err != nil {
		return err
	}
	image, err := k.Image()
	if err != nil {
		return err
	}
	initrd, err := kernel.Initramfs(prefix.Prefix(b.Prefix), k, uroot)
	if err != nil {
		return err
	}
	// Before the root filesystem, which can take minutes.
	if err := (vmm.BootConfig{Kernel: image, Initrd: initrd}).Check(spec.Memory); err != nil {
		return fmt.Errorf("kernel %s: %w", k.Path, err)
	}
	// A home holds no absolute path.
	info.Source = cmp.Or(strings.TrimPrefix(spec.Image, rootfs.RegistryPrefix), spec.Rootfs, "u-root")
	if spec.Rootfs != "" || filepath.IsAbs(spec.Image) {
		info.Source = filepath.Base(info.Source)
	}
	info.Kernel, info.Disk = k.Release, spec.Disk
	if !uroot {
		if err := b.storeFile(w, proto.SpaceRoot, func(out *os.File) (err error) {
			*config, err = rootfs.Build(ctx, *source, out, b.Progress)
			b.Progress("storing the root filesystem")
			return err
		}); err != nil {
			return err
		}
	}
	b.Progress("storing the kernel and an empty disk")
	if err := b.storeFile(w, proto.SpaceDisk, func(out *os.File) error { return rootfs.FormatDisk(ctx, out, spec.Disk) }); err != nil {
		return err
	}
	modules, err := k.ModuleDisk()
	if err == nil && modules != nil {
		err = storeBytes(w, proto.SpaceModules, modules)
	}
	return errors.Join(err, storeBytes(w, proto.SpaceKernel, image), storeBytes(w, proto.SpaceInitrd, initrd))
}

func storeBytes(w *snapshot.Writer, space string, content []byte) error {
	if err := w.Reset(space, int64(len(content))); err != nil {
		return err
	}
	return storeRange(w, space, bytes.NewReader(content), 0, int64(len(content)))
}

// storeFile stores what fill puts in a temporary file, and skips its holes.
func (b Builder) storeFile(w *snapshot.Writer, space string, fill func(*os.File) error) error {
	file, err := os.CreateTemp(b.Scratch, space+"-*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	if err := fill(file); err != nil {
		return err
	}
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	const page = snapshot.PageSize
	err = w.Reset(space, size)
	for end := int64(0); err == nil && end < size; {
		var start int64
		if start, err = file.Seek(end, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			return nil
		} else if err == nil {
			end, err = file.Seek(start, unix.SEEK_HOLE)
		}
		end = min((end+page-1)/page*page, size)
		if err == nil {
			err = storeRange(w, space, file, start/page*page, end)
		}
	}
	return err
}

func storeRange(w *snapshot.Writer, space string, r io.ReaderAt, off, end int64) error {
	buffer := make([]byte, min(1<<20, end-off))
	for ; off < end; off += int64(len(buffer)) {
		buffer = buffer[:min(int64(len(buffer)), end-off)]
		if n, err := r.ReadAt(buffer, off); n < len(buffer) {
			return err
		}
		if err := w.WriteAt(space, buffer, off); err != nil {
			return err
		}
	}
	return nil
}
