package system

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/wire"
)

const (
	volumesTag = "volumes"
	volumesDir = privateDir + "/volumes"
)

// volumes is the host folders that are mounted. The device is not touched until
// the first one, so that a template holds no filesystem session.
type volumes struct {
	deviceMounted bool
	mounted       []wire.Mount
}

// set makes the mounted volumes the wanted ones.
func (v *volumes) set(wanted []wire.Mount) error {
	// Outer folders first, so that no volume hides another.
	wanted = slices.Clone(wanted)
	slices.SortStableFunc(wanted, func(a, b wire.Mount) int { return strings.Compare(path.Clean(a.Path), path.Clean(b.Path)) })
	for i := len(v.mounted) - 1; i >= 0; i-- {
		if volume := v.mounted[i]; !slices.Contains(wanted, volume) {
			// It fails if the guest has unmounted or moved the volume itself.
			_ = unix.Unmount(volume.Path, unix.MNT_DETACH)
			v.mounted = slices.DeleteFunc(v.mounted, func(m wire.Mount) bool {
				return m == volume || strings.HasPrefix(path.Clean(m.Path), path.Clean(volume.Path)+"/")
			})
		}
	}
	for _, volume := range wanted {
		if slices.Contains(v.mounted, volume) {
			continue
		}
		if err := v.mount(volume); err != nil {
			return fmt.Errorf("volume %s: %w", volume.Path, err)
		}
		v.mounted = append(v.mounted, volume)
	}
	return nil
}

func (v *volumes) mount(volume wire.Mount) error {
	const flags = unix.MS_NOSUID | unix.MS_NODEV
	if !fs.ValidPath(volume.Name) || !path.IsAbs(volume.Path) || path.Clean(volume.Path) == "/" {
		return fmt.Errorf("cannot mount %q there", volume.Name)
	}
	if !v.deviceMounted {
		if err := (mount{volumesTag, volumesDir, "virtiofs", flags, ""}).apply(); err != nil {
			return err
		}
		v.deviceMounted = true
	}
	bind := mount{source: volumesDir + "/" + volume.Name, target: volume.Path, flags: unix.MS_BIND}
	if err := bind.apply(); err != nil || !volume.ReadOnly {
		return err
	}
	bind.flags |= unix.MS_REMOUNT | unix.MS_RDONLY | flags
	return bind.apply()
}
