package sandbox

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/vmm"
)

// ErrNoLinux is the cause of every error that says this host cannot run Linux guests.
var ErrNoLinux = errors.New("this host cannot run Linux guests")

// CheckHost runs a tiny guest to find out whether Linux can run here. Its error says what to do.
func CheckHost() error {
	const useRig = "use a host with hardware or nested virtualization, or the rig, which emulates one: " +
		"`make shell` in a checkout, or PREFIX/libexec/torpor/torpor-rig in an installation"
	switch err := vmm.CheckHost(); {
	case err == nil:
		return nil
	case errors.Is(err, vmm.ErrNoLinux):
		return fmt.Errorf("%w: its /dev/kvm is a software back end, in which a system call does not reach the guest's kernel; %s", ErrNoLinux, useRig)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w: %w; join the group that owns it (usually `sudo usermod -aG kvm $USER`) and log in again", ErrNoLinux, err)
	default:
		return fmt.Errorf("%w: %w; %s", ErrNoLinux, err, useRig)
	}
}

// checkHost is CheckHost once for each boot of the host, since it costs more than a wake.
func (h *Home) checkHost() error {
	marker := filepath.Join(h.dir, "host-checked")
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if checked, _ := os.ReadFile(marker); err == nil && bytes.Equal(checked, boot) {
		return nil
	}
	if err := CheckHost(); err != nil {
		return err
	}
	_ = os.WriteFile(marker, boot, 0o600) // without it the check is only repeated
	return nil
}
