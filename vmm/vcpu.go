package vmm

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/kvm"
)

// vcpu is a virtual CPU and the thread that owns it. Other goroutines hand it work.
type vcpu struct {
	kvm  *kvm.VCPU
	tid  int
	work chan func()
	gone chan error

	stopping atomic.Bool
	// released ends the wait of a guest that idles on IdlePort.
	released chan struct{}
}

func newVCPU(vm *kvm.VM, id int) (*vcpu, error) {
	c := &vcpu{work: make(chan func(), 1), gone: make(chan error, 1), released: make(chan struct{}, 1)}
	created := make(chan error)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		var err error
		c.tid = unix.Gettid()
		c.kvm, err = vm.CreateVCPU(id)
		if created <- err; err != nil {
			return
		}
		for work := range c.work {
			work()
		}
		c.gone <- c.kvm.Close()
	}()
	return c, <-created
}

// do runs f on the vCPU's thread, once the vCPU has stopped.
func (c *vcpu) do(f func(*kvm.VCPU) error) error {
	result := make(chan error, 1)
	c.work <- func() { result <- f(c.kvm) }
	return <-result
}

func (c *vcpu) close() error {
	close(c.work)
	return <-c.gone
}

// start runs the guest until stop, or until the guest ends.
func (c *vcpu) start(vm *VM) {
	c.stopping.Store(false)
	c.kvm.SetImmediateExit(false)
	c.work <- func() {
		if err := c.run(vm); err != nil {
			vm.Fail(err)
		}
	}
}

// stop asks the vCPU to leave the guest, and does not wait.
func (c *vcpu) stop() {
	c.stopping.Store(true)
	c.kvm.SetImmediateExit(true)
	select {
	case c.released <- struct{}{}:
	default:
	}
	// SIGURG is Go's own preemption signal: it is always handled and never harmful, so a
	// program that embeds us keeps its signal handling. The thread exists until close.
	_ = unix.Tgkill(unix.Getpid(), c.tid, unix.SIGURG)
}

func (c *vcpu) run(vm *VM) error {
	if err := c.kvm.NotifyPaused(); err != nil {
		return err
	}
	for {
		exit, err := c.kvm.Run()
		if err != nil {
			return err
		}
		switch exit.Reason {
		case kvm.ExitInterrupted:
			// Stop only here. After any other exit an instruction is half done, and it
			// is in no saved state until KVM_RUN has been entered once more.
			if c.stopping.Load() {
				return nil
			}
		case kvm.ExitIO:
			vm.exits.io.Add(1)
			if err := vm.board.port(exit, c.released); err != nil {
				return err
			}
		case kvm.ExitMMIO:
			vm.exits.mmio.Add(1)
			vm.board.mmio(exit)
		case kvm.ExitShutdown:
			return c.fault(errors.New("the guest triple-faulted"))
		case kvm.ExitFailEntry:
			return c.fault(fmt.Errorf("the CPU refused to enter the guest, for reason %#x", exit.Addr))
		case kvm.ExitInternalError:
			return c.fault(fmt.Errorf("KVM could not carry on the guest (internal error %d)", uint32(exit.Addr)))
		default:
			return c.fault(fmt.Errorf("KVM stopped the guest with exit %d, detail %#x", exit.Reason, exit.Addr))
		}
	}
}

func (c *vcpu) fault(cause error) error {
	regs, err := c.kvm.Regs()
	if err != nil {
		return errors.Join(cause, err)
	}
	return fmt.Errorf("%w at %#x", cause, regs.RIP)
}
