package server

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/torpor/torpor/guest/wire"
	"github.com/torpor/torpor/guest/wire/archive"
)

const (
	// firstRestartDelay doubles with each end of a service, until one comes after a run of healthyRun.
	firstRestartDelay = 100 * time.Millisecond
	healthyRun        = time.Minute
	// quickRestarts is how many ends in a row keep a guest awake for the restart. After that the service
	// is failing, and waits for a wake or for its delay, which is no reason to wake.
	quickRestarts = 6
	maxDoublings  = 15
	// keptOutput is how much of a service's output is repeated at the start of its next run.
	keptOutput = 16 << 10
)

// services are the commands that the agent keeps running.
type services struct {
	mu       sync.Mutex // guards what follows, and each service's state
	declared *wire.Services
	all      []*service // empty until the first wake
	env      []string   // the sandbox's own variables
	checks   int        // counts the runs of the command Ready

	launching sync.RWMutex // is read-locked during a launch, and guards held
	held      bool
}

// hold waits for the launches that are under way, and refuses later ones. In a copy whose
// files are being compared, a service that started after the processes were stopped would write to them.
func (ss *services) hold() {
	ss.launching.Lock()
	defer ss.launching.Unlock()
	ss.held = true
}

type service struct {
	id    string
	args  []string
	woken chan struct{}
	serviceState
}

type serviceState struct {
	since time.Time // of its present run; zero between runs
	ends  int       // in a row
	// failure says how its last run ended, and hopeless that it could not even start.
	failure  error
	hopeless bool
}

func (s *Server) servicesFile() string {
	return filepath.Join(filepath.Dir(s.config.DefaultsFile), "services")
}

// loadServices reads what declareServices stored. A guest is of use without them, so it only logs a failure.
func (s *Server) loadServices() {
	stored, err := os.ReadFile(s.servicesFile())
	if err == nil {
		s.services.declared, err = wire.Expect[*wire.Services](wire.NewConn(bytes.NewBuffer(stored)))
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.Printf("read the services: %v", err)
	}
}

// declareServices leaves syncing the file to the Settle that precedes a template's snapshot.
func (s *Server) declareServices(request *wire.Services) error {
	if slices.ContainsFunc(request.Commands, func(args []string) bool { return len(args) == 0 }) {
		return wire.Errorf(wire.ErrNotFound, "a service has no command")
	}
	s.services.mu.Lock()
	defer s.services.mu.Unlock()
	if s.services.declared != nil {
		return nil
	}
	var frame bytes.Buffer
	if err := wire.NewConn(&frame).Send(request); err != nil {
		return err
	}
	if err := archive.WriteFile(s.servicesFile(), &frame, 0o600, nil); err != nil {
		return fmt.Errorf("store the services: %w", err)
	}
	s.services.declared = request
	s.startServices()
	return nil
}

// wakeServices starts the services after a boot, and otherwise tries failing ones again.
func (s *Server) wakeServices(wake *wire.Wake) {
	if wake.Inspect {
		return
	}
	s.services.mu.Lock()
	defer s.services.mu.Unlock()
	s.services.env = wake.Env
	for _, v := range s.services.all {
		select {
		case v.woken <- struct{}{}:
		default:
		}
	}
	if s.services.declared != nil && s.services.all == nil {
		s.startServices()
	}
}

// startServices needs services.mu held.
func (s *Server) startServices() {
	for i, args := range s.services.declared.Commands {
		v := &service{id: fmt.Sprint("service-", i+1), args: args, woken: make(chan struct{})}
		s.services.all = append(s.services.all, v)
		go s.keepRunning(v)
	}
}

// restartIsDue reports whether a service is about to be started, for which the guest should stay awake.
func (ss *services) restartIsDue() bool {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	return slices.ContainsFunc(ss.all, func(v *service) bool { return v.since.IsZero() && v.ends < quickRestarts })
}

func (ss *services) update(change func()) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	change()
}

func (s *Server) keepRunning(v *service) {
	for output := []byte(nil); ; {
		began := time.Now()
		p, failure := s.launchService(v, output)
		hopeless := failure != nil
		if failure == nil {
			s.services.update(func() { v.since = began })
			var ending string
			output, ending, hopeless = awaitService(p)
			failure = withLastLine(ending, output)
			if len(output) > 0 && !bytes.HasSuffix(output, []byte("\n")) {
				output = append(output, '\n')
			}
			output = fmt.Appendf(output, restartNotice+"%s %s, and was started again\n", v.id, ending)
		}
		log.Printf("%s: %v", v.id, failure)
		ends := v.ends
		if time.Since(began) > healthyRun {
			ends = 0
		}
		s.services.update(func() { v.serviceState = serviceState{ends: ends + 1, failure: failure, hopeless: hopeless} })
		delay := time.NewTimer(firstRestartDelay << min(ends, maxDoublings))
		select {
		case <-delay.C:
		case <-v.woken:
		}
	}
}

// restartNotice starts the agent's own lines in a service's output.
const restartNotice = "torpor-init: "

// launchService starts a run of a service, which takes the place of the last one among the processes.
func (s *Server) launchService(v *service, earlierOutput []byte) (*process, error) {
	s.services.launching.RLock()
	defer s.services.launching.RUnlock()
	if s.services.held {
		return nil, errors.New("this guest is a copy whose files are being read")
	}
	if last, err := s.find(v.id); err == nil {
		s.forget(last)
	}
	s.mu.Lock()
	s.cancelled = slices.DeleteFunc(s.cancelled, func(id string) bool { return id == v.id })
	s.mu.Unlock()
	spec := wire.Spec{Args: v.args, Detached: true}
	s.services.update(func() { spec.Env = s.services.env })
	p, fresh, err := s.register(&wire.Start{ID: v.id, Spec: spec})
	if err != nil {
		return nil, err
	} else if !fresh {
		return nil, fmt.Errorf("another process has the id %s", v.id)
	}
	_ = p.log.Append(true, earlierOutput) // A command's log is never discarded.
	p.launchErr = s.launchCommand(p, spec)
	close(p.launched)
	if p.launchErr != nil {
		s.forget(p)
		return nil, p.launchErr
	}
	return p, nil
}

// awaitService waits until nothing is left of a run. A service that succeeds and leaves a daemon behind runs for as long as that does.
func awaitService(p *process) (output []byte, ending string, hopeless bool) {
	status := p.running.Wait()
	output = tailOf(p)
	if status.Signaled() || status.ExitStatus() != 0 {
		_ = p.running.Signal(syscall.SIGKILL) // It fails if nothing is left.
	}
	<-p.running.Gone()
	switch code := status.ExitStatus(); {
	case p.running.OutOfMemory.Load():
		return output, "ran out of memory", false
	case status.Signaled():
		return output, fmt.Sprintf("was ended by signal %d", status.Signal()), false
	default:
		// These are a shell's codes for a program that it cannot run or find.
		return output, fmt.Sprint("ended with status ", code), code == 126 || code == 127
	}
}

// tailOf waits for the end of a process's output, and returns the last of it.
func tailOf(p *process) (tail []byte) {
	end := p.log.Stats().End
	offset := end - min(end, keptOutput)
	reader, err := p.log.Attach(1, offset, offset)
	if err != nil {
		return nil
	}
	defer reader.Leave()
	for {
		piece, err := reader.Next()
		if err != nil {
			return tail
		}
		tail = append(tail, piece.Data...)
		reader.Ack(math.MaxUint64)
		tail = tail[max(len(tail)-keptOutput, 0):]
	}
}

// withLastLine returns an error with the last line of a command's output, which often says why it failed.
func withLastLine(ending string, output []byte) error {
	text := strings.TrimSpace(string(output[max(len(output)-500, 0):]))
	line := text[strings.LastIndexAny(text, "\r\n")+1:]
	if line == "" || strings.HasPrefix(line, restartNotice) {
		return errors.New(ending)
	}
	return fmt.Errorf("%s: %s", ending, line)
}
