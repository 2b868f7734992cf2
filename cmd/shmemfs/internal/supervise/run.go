package supervise

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"time"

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
	Policy
}

// Policy says what happens when a command fails. By default the others are stopped, and the job fails.
type Policy struct {
	Restarts  int  // how many times all the commands are started again
	KeepGoing bool // the others may finish, even after a PE is lost
}

// readerPatience is how long the reader of the output is waited for, after a signal that should end `run`.
const readerPatience = 2 * time.Second

// runner is a Run in progress. Its loop never blocks on the output, so that it always hears signals.
type runner struct {
	Run
	inherited []*os.File
	output    *output
	children  map[int]*child // by PE
	events    chan event

	running  int             // the PEs that have not ended
	status   int             // of the first failure
	signal   int             // the status that stands for the first ending signal, or 0
	said     map[string]bool // the topics of the messages so far
	lastSaid chan struct{}   // closed once the latest message has gone to the output
}

// event is news of one PE's process.
type event struct {
	report
	pe      int
	started bool // it has reported Started
	died    bool // it was killed, or has crashed
	gone    bool // and so are its commands and its mount
}

// Wait runs the command on each PE, and returns the job's exit status.
func (run Run) Wait() int {
	signals := notifyForwarded()
	// A closed pipe must give an error, not kill this process before it has cleaned up.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
	r := &runner{Run: run, children: map[int]*child{}, events: make(chan event), said: map[string]bool{}}
	var written <-chan struct{}
	r.output, written = newOutput()
	if err := r.startAll(); err != nil {
		r.say(err.Error())
		r.fail(StatusFailed)
	}
	r.awaitPEs(signals)
	r.awaitOutput(signals, written)
	return r.status
}

func (r *runner) awaitPEs(signals <-chan os.Signal) {
	var checks <-chan time.Time
	for r.running > 0 {
		select {
		case s := <-signals:
			r.forward(s)
			if r.signal != 0 && checks == nil {
				checks = time.Tick(readerPatience / 10)
			}
		case <-checks:
			// A PE that is blocked on its output cannot end.
			if r.output.stalledFor() > readerPatience {
				r.output.abandon()
			}
		case err := <-r.output.failures:
			r.outputFailed(err, r.say)
		case e := <-r.events:
			r.handle(e)
		}
	}
}

func (r *runner) handle(e event) {
	for _, text := range append(e.Warnings, e.Problem) {
		r.say(text)
	}
	for _, m := range e.Messages {
		r.sayAbout(m.Topic, m.Text)
	}
	if e.Loss != "" && !r.children[e.pe].dismissed { // or else this process has caused the loss, or has explained it
		r.sayAbout(lossTopic(e.LostPE), e.Loss)
		if lost := r.children[e.LostPE]; lost != nil { // it may be only stopped, and would then never end
			lost.dismiss()
		}
	}
	switch {
	case e.died && !e.started && r.signal != 0: // the forwarded signal came before it could catch any
		r.fail(r.signal)
	case e.died:
		r.sayAbout(lossTopic(e.pe), fmt.Sprintf("the process of PE %d died%s", e.pe, r.afterLoss()))
		r.status = cmp.Or(r.status, StatusFailed)
		if !r.KeepGoing || !e.started {
			r.fail(StatusFailed)
		}
	case e.Last && e.started:
		r.status = cmp.Or(r.status, e.Status)
	case e.Last:
		r.fail(e.Status)
	}
	if e.gone {
		r.running--
	}
}

func lossTopic(pe int) string { return fmt.Sprint("the loss of PE ", pe) }

// afterLoss ends a sentence that says that a PE is lost.
func (p Policy) afterLoss() string {
	switch {
	case p.KeepGoing:
		return "; the others go on"
	case p.Restarts > 0:
		return "; its memory is gone, so the job cannot restart"
	}
	return ""
}

// awaitOutput waits until the PEs' last output is written, or for readerPatience after an ending signal.
func (r *runner) awaitOutput(signals <-chan os.Signal, written <-chan struct{}) {
	r.output.finish()
	var limit <-chan time.Time
	for {
		if r.signal != 0 || r.status != 0 {
			r.output.closePipes()
		}
		if r.signal != 0 && limit == nil {
			limit = time.After(readerPatience)
		}
		select {
		case s := <-signals:
			if slices.Contains(endingSignals, s) {
				r.signal = signalStatus(s)
				r.fail(r.signal)
			}
		case err := <-r.output.failures:
			r.outputFailed(err, sayLast)
		case <-limit:
			r.outputDropped()
			return
		case <-r.output.abandoned:
			r.outputDropped()
			return
		case <-written:
			for len(r.output.failures) > 0 {
				r.outputFailed(<-r.output.failures, sayLast)
			}
			if err := os.Stdout.Close(); err != nil { // NFS reports a full disk only now
				r.outputFailed(err, sayLast)
			}
			select {
			case <-r.output.abandoned:
				r.outputDropped()
			default:
			}
			return
		}
	}
}

// outputFailed ends the job. A closed pipe, as in `| head -1`, ends it quietly, as it does other programs.
func (r *runner) outputFailed(err error, say func(string)) {
	if errors.Is(err, unix.EPIPE) {
		r.fail(signalStatus(unix.SIGPIPE))
		return
	}
	say(fmt.Sprintf("the commands' output is lost: %v", err))
	r.fail(StatusFailed)
}

func (r *runner) outputDropped() {
	r.fail(r.signal)
	sayLast("some output was dropped, because its reader did not take it in time after the signal")
}

// say prints a message after those before it, without waiting for the reader.
func (r *runner) say(message string) { r.sayAbout(message, message) }

// sayAbout is say, unless something has been said on that topic already.
func (r *runner) sayAbout(topic, message string) {
	if message == "" || r.said[topic] {
		return
	}
	r.said[topic] = true
	previous, sent := r.lastSaid, make(chan struct{})
	r.lastSaid = sent
	r.output.sources.Go(func() {
		defer close(sent)
		if previous != nil {
			<-previous
		}
		r.output.send(os.Stderr, messageLine(message))
	})
}

// sayLast prints a message when the output has ended. Standard error may be what has stalled, so it waits only briefly.
func sayLast(message string) {
	done := make(chan struct{})
	go func() {
		_, _ = os.Stderr.Write(messageLine(message))
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(readerPatience / 4):
	}
}

func messageLine(message string) []byte { return []byte("shmemfs: " + message + "\n") }

func (r *runner) forward(s os.Signal) {
	ending := slices.Contains(endingSignals, s)
	if ending {
		r.signal = cmp.Or(r.signal, signalStatus(s))
	}
	for _, c := range r.children {
		_ = c.Process.Signal(s)
		if ending {
			_ = c.Process.Signal(unix.SIGCONT) // a stopped PE would never act on it
		}
	}
}

// fail ends the job. status is its exit status, unless it has failed already.
func (r *runner) fail(status int) {
	r.status = cmp.Or(r.status, status)
	for _, c := range r.children {
		c.dismiss()
	}
}

func (r *runner) startAll() error {
	temporary, err := filepath.Abs(os.TempDir())
	if err == nil {
		temporary, err = filepath.EvalSymlinks(temporary)
	}
	if err != nil {
		return fmt.Errorf("%w: set TMPDIR to a directory to mount under", err)
	}
	r.inherited, err = takeInherited()
	if err != nil {
		return err
	}
	for _, spec := range r.Specs {
		spec.Dir = filepath.Join(temporary, fmt.Sprintf("shmemfs-%d-%.10s", spec.PE, rand.Text()))
		c, err := r.start(spec)
		if err != nil {
			return err
		}
		r.children[spec.PE] = c
		r.running++
		go r.watch(c, spec)
	}
	return nil
}

func (r *runner) start(spec daemon.Spec) (*child, error) {
	c, err := newChild(orders{Spec: spec, Command: true, Policy: r.Policy}, r.Command, r.inherited)
	if err != nil {
		return nil, err
	}
	if spec.PE == 0 {
		c.Stdin = os.Stdin
	}
	if spec.NPEs == 1 && !r.Tag { // there are no lines to keep apart
		c.Stdout, c.Stderr = os.Stdout, os.Stderr
		return c, c.start()
	}
	prefix := ""
	if r.Tag {
		prefix = fmt.Sprintf("[%d] ", spec.PE)
	}
	stdout, stdoutErr := r.output.pipe(os.Stdout, prefix)
	stderr, stderrErr := r.output.pipe(os.Stderr, prefix)
	defer func() { _, _ = stdout.Close(), stderr.Close() }()
	if err := cmp.Or(stdoutErr, stderrErr); err != nil {
		return nil, err
	}
	c.Stdout, c.Stderr = stdout, stderr
	return c, c.start()
}

// watch turns the life of a PE's process into events.
func (r *runner) watch(c *child, spec daemon.Spec) {
	for started := false; ; {
		news, err := rpc.Receive[report](c.socket)
		if err != nil {
			r.events <- event{pe: spec.PE, started: started, died: true}
			r.events <- event{report: report{Problem: clearUpAfter(c, spec.Dir)}, gone: true}
			return
		}
		started = started || news.Started
		r.events <- event{report: news, pe: spec.PE, started: started}
		if news.Last {
			_ = c.Wait() // the report had its status
			r.events <- event{gone: true}
			return
		}
	}
}

// clearUpAfter removes the commands and the mount that a killed PE has left. It says what went wrong, if anything.
func clearUpAfter(c *child, dir string) (problem string) {
	// The process is reaped last, so that its id, which is also its session's, cannot be reused meanwhile.
	_ = unix.Waitid(unix.P_PID, c.Process.Pid, nil, unix.WEXITED|unix.WNOWAIT, nil)
	defer func() { _ = c.Wait() }()
	endProcesses(func() []int { return session(c.Process.Pid) }, true)
	if err := fuseloop.ClearDead(dir); err != nil {
		return err.Error()
	}
	_ = os.Remove(dir)
	return ""
}
