package suite

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/vmm"
)

// procField returns the value on the first line of a file in /proc that has this name, less any "kB".
func procField(path, name string) string {
	match := regexp.MustCompile(`(?m)^` + name + `\s*:\s*(.*?)( kB)?$`).FindSubmatch(must(os.ReadFile(path)))
	if match == nil {
		check(fmt.Errorf("%s has no %s", path, name))
	}
	return string(match[1])
}

func procNumber(path, name string) float64 {
	return must(strconv.ParseFloat(procField(path, name), 64))
}

func availableMiB() float64 { return procNumber("/proc/meminfo", "MemAvailable") / 1024 }

func describeMachine() string {
	var name unix.Utsname
	check(unix.Uname(&name))
	return fmt.Sprintf("%d × %s, %.0f GiB, Linux %s", runtime.NumCPU(), procField("/proc/cpuinfo", "model name"),
		procNumber("/proc/meminfo", "MemTotal")/(1<<20), unix.ByteSliceToString(name.Release[:]))
}

func describeLane(linux bool) string {
	guest := "the probe guest"
	if linux {
		guest = "Linux guests"
	}
	if os.Getenv("TORPOR_LANE") == "rig" {
		return guest + " in the rig, which is emulated: only the ratios mean anything"
	}
	err := vmm.CheckHost()
	if errors.Is(err, vmm.ErrNoLinux) && !linux {
		return guest + ", natively, on a software back end of KVM"
	}
	check(err)
	return guest + ", natively, on mainline KVM"
}

// evict drops the files under a folder from the page cache. None of them may be mapped.
func evict(dir string) {
	check(filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		// A dirty page would stay.
		return errors.Join(unix.Fdatasync(int(file.Fd())), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close())
	}))
}
