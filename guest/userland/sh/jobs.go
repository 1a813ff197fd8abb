package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/interp"
	"mvdan.cc/sh/v3/syntax"
)

// The interpreter runs "COMMAND &" in a goroutine, which has no pid and dies
// with the shell. Go cannot fork, so jobTable rewrites such a statement into a
// call that starts a second shell with this one's variables and functions.
// These are the commands that the rewritten script calls.
const (
	spawnCommand = "__sh_spawn"
	waitCommand  = "__sh_wait"
	execCommand  = "__sh_exec"
	lastJobVar   = "__sh_last_job"
)

// jobTable holds the shell's background processes.
type jobTable struct {
	name      string   // $0
	functions []string // the source of every function parsed so far

	mu   sync.Mutex
	jobs []*exec.Cmd // guarded by mu; started and not yet waited for
	last int         // guarded by mu; $!
}

// rewrite replaces the background statements under root, and each $!.
func (t *jobTable) rewrite(root syntax.Node) {
	syntax.Walk(root, func(node syntax.Node) bool {
		switch node := node.(type) {
		case *syntax.FuncDecl:
			t.functions = append(t.functions, source(node))
		case *syntax.ParamExp:
			if node.Param != nil && node.Param.Value == "!" {
				node.Param.Value = lastJobVar
			}
		case *syntax.Stmt:
			if node.Background {
				node.Background = false
				*node = syntax.Stmt{Position: node.Position, Cmd: spawnCall(node)}
				return false
			}
		}
		return true
	})
}

// spawnCall returns the command that runs statement in another process.
func spawnCall(statement *syntax.Stmt) syntax.Command {
	if call, ok := statement.Cmd.(*syntax.CallExpr); ok && len(call.Args) > 0 && !statement.Negated {
		// The job's pid must be the program's, or kill $! would miss it.
		call.Args = slices.Insert(call.Args, 0, &syntax.Word{Parts: []syntax.WordPart{&syntax.Lit{Value: execCommand}}})
	}
	text := fmt.Sprintf(`{ %s %s "$@"; %s=$(%[1]s); }`, spawnCommand, quote(source(statement)), lastJobVar)
	// The text is a constant around a quoted word, so it parses.
	file, _ := syntax.NewParser().Parse(strings.NewReader(text), "")
	return file.Stmts[0].Cmd
}

// redirectBuiltins sends wait to the job table, and unwraps a job that turns
// out to be a function or builtin, which no process can be replaced by.
func (t *jobTable) redirectBuiltins(ctx context.Context, args []string) ([]string, error) {
	switch {
	case args[0] == "wait":
		return append([]string{waitCommand}, args[1:]...), nil
	case args[0] == execCommand && len(args) > 1:
		shell := interp.HandlerCtx(ctx)
		isFunction := slices.ContainsFunc(t.functions, func(text string) bool {
			return strings.HasPrefix(strings.TrimPrefix(text, "function "), args[1]+"(")
		})
		if _, err := interp.LookPathDir(shell.Dir, shell.Env, args[1]); err != nil || isFunction {
			return args[1:], nil
		}
	}
	return args, nil
}

func (t *jobTable) handle(next interp.ExecHandlerFunc) interp.ExecHandlerFunc {
	return func(ctx context.Context, args []string) error {
		shell := interp.HandlerCtx(ctx)
		switch {
		case args[0] == spawnCommand && len(args) == 1:
			t.mu.Lock()
			defer t.mu.Unlock()
			_, err := fmt.Fprint(shell.Stdout, t.last)
			return err
		case args[0] == spawnCommand:
			return t.spawn(shell, args[1], args[2:])
		case args[0] == waitCommand:
			return t.wait(args[1:])
		case args[0] == execCommand && len(args) > 1:
			if err := become(shell, args[1:]); !errors.Is(err, errors.ErrUnsupported) {
				return err
			}
			return next(ctx, args[1:])
		}
		return next(ctx, args)
	}
}

func (t *jobTable) spawn(shell interp.HandlerContext, text string, params []string) error {
	exported, private := variables(shell.Env)
	script := strings.Join(slices.Concat(private, t.functions, []string{text}), "\n")
	job := &exec.Cmd{
		Path:   "/proc/self/exe",
		Args:   append([]string{"sh", "-c", script, t.name}, params...),
		Env:    exported,
		Dir:    shell.Dir,
		Stdout: shell.Stdout,
		Stderr: shell.Stderr,
	}
	if err := job.Start(); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.jobs, t.last = append(t.jobs, job), job.Process.Pid
	return nil
}

// wait waits for the jobs with the given pids, or for all.
func (t *jobTable) wait(pids []string) error {
	if len(pids) == 0 {
		for job := t.take(""); job != nil; job = t.take("") {
			statusOf(job)
		}
		return nil
	}
	var status uint8
	for _, pid := range pids {
		status = 127
		if job := t.take(pid); job != nil {
			status = statusOf(job)
		}
	}
	return interp.NewExitStatus(status)
}

// take removes the job with the given pid from the table; any job if pid is empty.
func (t *jobTable) take(pid string) *exec.Cmd {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i, job := range t.jobs {
		if pid == "" || pid == strconv.Itoa(job.Process.Pid) {
			t.jobs = slices.Delete(t.jobs, i, i+1)
			return job
		}
	}
	return nil
}

func statusOf(job *exec.Cmd) uint8 {
	if job.Wait(); job.ProcessState == nil {
		return 127
	}
	status := job.ProcessState.Sys().(syscall.WaitStatus)
	if status.Signaled() {
		return 128 + uint8(status.Signal())
	}
	return uint8(status.ExitStatus())
}

// become replaces this process by a program. It returns ErrUnsupported when a
// stream is no file, as with a here-document, and the shell must stay to feed it.
func become(shell interp.HandlerContext, args []string) error {
	program, err := interp.LookPathDir(shell.Dir, shell.Env, args[0])
	if err != nil {
		return errors.ErrUnsupported
	}
	var copies [3]int
	for fd, stream := range []any{shell.Stdin, shell.Stdout, shell.Stderr} {
		file, ok := stream.(*os.File)
		if !ok {
			return errors.ErrUnsupported
		}
		if info, err := file.Stat(); err != nil || fd == 0 && info.Mode()&os.ModeNamedPipe != 0 {
			return errors.ErrUnsupported
		}
		// Copied first, since one redirection may name another's target.
		if copies[fd], err = syscall.Dup(int(file.Fd())); err != nil {
			return err
		}
		syscall.CloseOnExec(copies[fd])
	}
	for fd, from := range copies {
		if err := syscall.Dup3(from, fd, 0); err != nil {
			return err
		}
	}
	exported, _ := variables(shell.Env)
	return syscall.Exec(program, args, exported)
}

// variables returns the environment, and assignments that set the rest.
func variables(env expand.Environ) (exported, private []string) {
	seen := map[string]bool{}
	env.Each(func(name string, _ expand.Variable) bool {
		value := env.Get(name)
		switch {
		case seen[name] || !value.IsSet():
		case value.Exported:
			exported = append(exported, name+"="+value.String())
		case value.ReadOnly || !syntax.ValidName(name):
		case value.Kind == expand.Indexed:
			var words []string
			for _, word := range value.List {
				words = append(words, quote(word))
			}
			private = append(private, name+"=("+strings.Join(words, " ")+")")
		default:
			private = append(private, name+"="+quote(value.String()))
		}
		seen[name] = true
		return true
	})
	return exported, private
}

func source(node syntax.Node) string {
	var text strings.Builder
	// A Builder takes every write, and the printer knows every parsed command.
	_ = syntax.NewPrinter().Print(&text, node)
	return text.String()
}

func quote(text string) string {
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
