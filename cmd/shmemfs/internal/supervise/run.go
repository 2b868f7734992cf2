package supervise

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"shmemfs/cmd/shmemfs/internal/daemon"
	"shmemfs/fs/fuseloop"
	"shmemfs/keyxchg/rpc"
)

// Run is the PEs of a job that this process starts.
type Run struct {
	Specs   []daemon.Spec // with no Dir
	Command []string
	Tag     bool // start each line of output with the PE's number
	Warn    func(string)

	output sync.Mutex // one line at a time
	said   map[string]bool
}

// Wait runs the command on each PE, and returns the job's exit status.
func (r *Run) Wait() int {
	r.said = map[string]bool{}
	signals := notifyForwarded()
	statuses := make(chan int, len(r.Specs))
	var children []*child
	dismiss := func() {
		for _, c := range children {
			if raw, err := c.socket.SyscallConn(); err == nil { // its last words can still be read
				_ = raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_WR) })
			}
		}
	}
	result := 0
	for _, spec := range r.Specs {
		c, err := r.start(spec, statuses)
		if err != nil {
			r.say(err.Error())
			result = StatusFailed
			dismiss()
			break
		}
		children = append(children, c)
	}
	for running := len(children); running > 0; {
		select {
		case s := <-signals:
			for _, c := range children {
				_ = c.Process.Signal(s)
			}
		case status := <-statuses:
			if running--; status != 0 && result == 0 {
				result = status
				dismiss()
			}
		}
	}
	return result
}

// say does not repeat itself, since PEs mostly fail alike.
func (r *Run) say(message string) {
	r.output.Lock()
	defer r.output.Unlock()
	if message != "" && !r.said[message] {
		r.said[message] = true
		r.Warn(message)
	}
}

func (r *Run) start(spec daemon.Spec, statuses chan<- int) (*child, error) {
	temporary, err := filepath.Abs(os.TempDir())
	if err == nil {
		temporary, err = filepath.EvalSymlinks(temporary)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: set TMPDIR to a directory to mount under", err)
	}
	spec.Dir = filepath.Join(temporary, fmt.Sprintf("shmemfs-%d-%.10s", spec.PE, rand.Text()))
	c, err := newChild(spec, r.Command)
	if err != nil {
		return nil, err
	}
	if spec.PE == 0 {
		c.Stdin = os.Stdin
	}
	out, errs := r.lines(os.Stdout, spec.PE), r.lines(os.Stderr, spec.PE)
	if c.Stdout, c.Stderr = out, errs; spec.NPEs == 1 && !r.Tag {
		c.Stdout, c.Stderr = os.Stdout, os.Stderr
	}
	if err := c.start(); err != nil {
		return nil, err
	}
	go func() {
		r.relayReports(c)
		// A PE that was killed has left its command and its mount.
		_ = unix.Waitid(unix.P_PID, c.Process.Pid, nil, unix.WEXITED|unix.WNOWAIT, nil)
		if _, err := os.Lstat(spec.Dir); !os.IsNotExist(err) {
			r.say(fmt.Sprintf("the process of PE %d died", spec.PE))
			endSession(c.Process.Pid, true)
			if err := fuseloop.ClearDead(spec.Dir); err != nil {
				r.say(err.Error())
			}
			_ = os.Remove(spec.Dir)
		}
		status := exitStatus(c.Cmd)
		out.flush()
		errs.flush()
		statuses <- status
	}()
	return c, nil
}

func (r *Run) relayReports(c *child) {
	for {
		news, err := rpc.Receive[report](c.socket)
		if err != nil {
			return
		}
		for _, warning := range append(news.Warnings, news.Problem) {
			r.say(warning)
		}
	}
}

// lineWriter passes on whole lines.
type lineWriter struct {
	to      io.Writer
	turn    *sync.Mutex
	prefix  []byte
	pending []byte
}

// longestLine is how much is held back for a newline.
const longestLine = 1 << 20

func (r *Run) lines(to io.Writer, pe int) *lineWriter {
	w := &lineWriter{to: to, turn: &r.output}
	if r.Tag {
		w.prefix = fmt.Appendf(nil, "[%d] ", pe)
	}
	return w
}

func (w *lineWriter) Write(p []byte) (int, error) {
	whole := bytes.LastIndexByte(p, '\n') + 1
	if whole == 0 && len(w.pending)+len(p) >= longestLine {
		whole = len(p)
	}
	var err error
	if w.pending = append(w.pending, p[:whole]...); whole > 0 {
		err = w.send()
	}
	w.pending = append(w.pending, p[whole:]...)
	return len(p), err
}

func (w *lineWriter) flush() { _ = w.send() } // there is nobody left to tell

func (w *lineWriter) send() error {
	text := w.pending
	if w.pending = w.pending[:0]; w.prefix != nil {
		var tagged []byte
		for line := range bytes.Lines(text) {
			tagged = append(append(append(tagged, w.prefix...), bytes.TrimSuffix(line, []byte{'\n'})...), '\n')
		}
		text = tagged
	}
	w.turn.Lock()
	defer w.turn.Unlock()
	_, err := w.to.Write(text)
	return err
}
