package system

import (
	"cmp"
	"errors"
	"log"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/guest/internal/child"
)

const (
	sidecarProgram = runDir + "/agentmem"
	sidecarLink    = "/usr/bin/agentmem"
	sidecarSocket  = "/run/agentmem.sock"
	// sidecarPatience bounds the wait for the sidecar at boot.
	sidecarPatience = time.Minute
	// maxRestarts is how many quick deaths in a row end the restarts, so that a
	// broken store does not keep an idle guest awake.
	maxRestarts = 8
)

var sidecarEnv = []string{
	"AGENTMEM_DIR=/var/lib/agentmem",
	"AGENTMEM_HOST=" + hostSocket,
}

// startSidecar starts agentmem if the initramfs has it, and returns once that
// listens or has failed. A guest is of use without it.
func startSidecar(reaper *child.Reaper) error {
	if _, err := os.Stat(sidecarProgram); err != nil {
		return nil
	}
	if _, err := os.Lstat(sidecarLink); err != nil {
		tolerate(cmp.Or(os.MkdirAll("/usr/bin", 0o755), os.Symlink(sidecarProgram, sidecarLink)))
	}
	start := func() (*child.Process, error) {
		return startOnConsole(reaper, []string{sidecarProgram, "serve"}, sidecarEnv)
	}
	first, err := start()
	if err != nil {
		return err
	}
	tolerate(awaitSidecar(first))
	go superviseSidecar(first, start)
	return nil
}

func awaitSidecar(sidecar *child.Process) error {
	for deadline := time.Now().Add(sidecarPatience); time.Now().Before(deadline); {
		if unix.Access(sidecarSocket, unix.F_OK) == nil {
			return nil
		}
		select {
		case <-sidecar.Exited():
			return nil // Its supervisor reports that.
		case <-time.After(20 * time.Millisecond):
		}
	}
	return errors.New("agentmem is not listening yet")
}

func superviseSidecar(sidecar *child.Process, start func() (*child.Process, error)) {
	for deaths := 0; deaths < maxRestarts; deaths++ {
		started := time.Now()
		log.Printf("agentmem ended: %v", cmp.Or(failureOf(sidecar.Wait()), errors.New("exit status 0")))
		if time.Since(started) > time.Minute {
			deaths = 0
		}
		time.Sleep(50 * time.Millisecond << deaths)
		var err error
		if sidecar, err = start(); err != nil {
			log.Printf("restart agentmem: %v", err)
			return
		}
	}
	log.Printf("agentmem was restarted %d times in a row; this start is its last", maxRestarts)
}
