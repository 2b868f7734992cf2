package supervise

import (
	"context"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/cmd/shmemfs/internal/daemon"
	"shmemfs/cmd/shmemfs/internal/notices"
	"shmemfs/fs"
)

// task is a PE that runs a command, and lives until every PE's has ended. The PEs
// decide among themselves how the job ends, so it is the same under every launcher:
//
//	       all have posted Ended       all have posted Stopped         all have posted Cleared
//	run ---------------------------> stop ------------------------> clear ------------------------> run
//	       (if one failed, and restarts are left; otherwise the job is over)
//
// One goroutine runs all its methods.
type task struct {
	*daemon.PE
	Policy
	spec      daemon.Spec
	command   command
	wanted    context.Context // ends when `run` has gone, or has dismissed this PE
	tell      func(report)
	signals   chan os.Signal
	log       *notices.Log
	ledger    ledger
	attendant *attendant

	signal syscall.Signal   // the first ending signal that this PE got, or 0
	relay  <-chan time.Time // fires when another PE's ending signal should have come here too

	// These are for the present attempt.
	attempt        int
	pid            int // of the command, or 0 when it is not running
	exited         chan unix.WaitStatus
	heardOfFailure time.Time // when this PE heard that a command had failed
	stopped        chan bool // nil until the processes are being stopped; it then says whether all have gone
}

func runTask(wanted context.Context, o orders, args []string, tell func(report)) int {
	t := &task{Policy: o.Policy, spec: o.Spec, wanted: wanted, tell: tell, signals: notifyForwarded()}
	fail := func(err error) int {
		tell(report{Problem: err.Error()})
		return StatusFailed
	}
	var err error
	t.command, err = newCommand(args)
	if err == nil && t.Restarts > 0 {
		err = adoptOrphans()
	}
	if err == nil {
		err = os.Mkdir(t.spec.Dir, 0o700)
	}
	if err != nil {
		return fail(err)
	}
	defer func() { _ = os.Remove(t.spec.Dir) }()
	t.PE, err = daemon.Start(t.spec)
	if err != nil {
		return fail(err)
	}
	defer t.Close()
	t.log, t.attendant = notices.New(t.Job.Peers), &attendant{pe: t.spec.PE, tell: tell}
	t.attendant.begin(0)
	t.Mount.Supervise(t.attendant)
	if status := t.join(); status != 0 {
		t.Abandon()
		return status
	}
	tell(report{Warnings: t.Warnings, Started: true})
	t.log.Start()
	status := t.runAttempts()

	t.Mount.AwaitReleases(wanted) // a descriptor's unread failure is printed when it is released
	t.beginStopping()
	parting, cancel := context.WithTimeout(wanted, t.spec.Timeout)
	defer cancel()
	t.log.Finish(parting)
	<-t.stopped
	return status
}

// join returns 0 once every PE is up.
func (t *task) join() int {
	ctx, cancel := context.WithCancel(t.wanted)
	defer cancel()
	joined := make(chan error, 1)
	go func() {
		err := t.Join(ctx)
		if err == nil {
			err = t.Job.AwaitEveryone(ctx)
		}
		joined <- err
	}()
	for status := 0; ; {
		select {
		case s := <-t.signals:
			if slices.Contains(endingSignals, s) {
				status = signalStatus(s)
				cancel()
			}
		case err := <-joined:
			if status != 0 || err == nil {
				return status
			}
			// If another PE could not start, `run` is about to dismiss this one, and that PE's message is the one to print.
			select {
			case <-t.wanted.Done():
			case <-time.After(100 * time.Millisecond):
				t.tell(report{Problem: err.Error()})
			}
			return StatusFailed
		}
	}
}

// runAttempts returns the job's exit status.
func (t *task) runAttempts() int {
	for {
		t.startCommand()
		ended, ok := t.await(notices.Ended)
		switch {
		case !ok || len(t.ledger.lost) > 0:
			return StatusFailed
		case ended.failure == nil:
			return 0
		}
		first := *ended.failure
		if t.attempt == t.Restarts || ended.final {
			if !t.KeepGoing {
				t.announce(first, "")
			}
			return first.Status
		}
		t.announce(first, fmt.Sprintf("; starting all again (restart %d of %d)", t.attempt+1, t.Restarts))
		if !t.takeStep(notices.Stopped, t.stop) || !t.takeStep(notices.Cleared, t.clear) {
			return StatusFailed
		}
		t.attempt++
		t.heardOfFailure, t.stopped = time.Time{}, nil
		t.attendant.begin(t.attempt)
	}
}

// announce names a failed command, if it is this PE's. Like a shell, it says nothing of a death that the user asked for.
func (t *task) announce(n notices.Notice, sequel string) {
	if n.PE == t.spec.PE && !n.Final && (n.Signal != unix.SIGPIPE || sequel != "") {
		text := fmt.Sprintf("the command of PE %d %s%s", n.PE, fs.EndedCommand{Status: n.Status, Signal: int(n.Signal)}.How(), sequel)
		t.tell(report{Messages: []message{{text, text}}})
	}
}

func (t *task) subject(kind notices.Kind) notices.Subject {
	return notices.Subject{Kind: kind, PE: t.spec.PE, Attempt: t.attempt}
}

func (t *task) startCommand() {
	if t.signal != 0 { // it came during the restart
		t.postEnding(notices.Notice{Status: signalStatus(t.signal), Signal: t.signal})
		return
	}
	pid, err := t.command.start(t.spec, t.attempt)
	if err != nil {
		t.tell(report{Problem: err.Error()})
		t.postEnding(notices.Notice{Status: statusForStartError(err), Final: true})
		return
	}
	exited := make(chan unix.WaitStatus, 1)
	t.pid, t.exited = pid, exited
	go func() { exited <- reapUntil(pid) }()
}

func (t *task) commandExited(status unix.WaitStatus) {
	t.pid = 0
	n := notices.Notice{Status: status.ExitStatus()}
	if status.Signaled() {
		n.Status, n.Signal = signalStatus(status.Signal()), status.Signal()
	}
	if n.Status != 0 {
		t.Mount.AwaitReleases(t.wanted) // so that the cause of an unread failure is printed before this PE falls silent
	}
	n = t.postEnding(n)
	if t.KeepGoing && n.Status != 0 {
		t.announce(n, "; the others go on")
	}
}

func (t *task) postEnding(n notices.Notice) notices.Notice {
	// A command that is killed in a collective makes the other members fail before it has quite
	// ended, and they may exit sooner than it. So its failure dates from the collective's.
	when := time.Now()
	if signalled := t.Job.Teams.LastSignalled(); when.Sub(signalled) < time.Second {
		when = signalled
	}
	n.Subject, n.Final = t.subject(notices.Ended), n.Final || t.signal != 0
	n.Time, n.Later = when.UnixMicro(), !t.heardOfFailure.IsZero() && t.heardOfFailure.Before(when)
	t.Job.Teams.CommandEnded(t.spec.PE) // before any other PE can ask how far it had got
	t.log.Post(n)
	t.shareSignal()
	return n
}

// await handles whatever happens until every PE has posted a notice of that kind. It reports false if the job must end at once.
func (t *task) await(kind notices.Kind) (_ *step, ok bool) {
	s := t.ledger.step(kind, t.attempt)
	for {
		news, changed := t.log.After(t.ledger.read)
		// It stops at the notice that completes the step, since a PE that leaves after the last step may seem lost.
		for i := 0; i < len(news) && !t.ledger.isComplete(s, t.spec.NPEs); i++ {
			t.take(news[i])
		}
		switch {
		case len(t.ledger.lost) > 0 && !t.KeepGoing:
			return s, false
		case t.ledger.isComplete(s, t.spec.NPEs):
			return s, true
		case kind == notices.Ended && s.failure != nil && !t.KeepGoing:
			t.beginStopping()
		}
		select {
		case <-changed:
		case status := <-t.exited:
			t.commandExited(status)
		case s := <-t.signals:
			t.forward(s.(syscall.Signal))
		case <-t.relay:
			if t.signal == 0 {
				t.forward(t.ledger.signal)
			}
		case <-t.wanted.Done():
			return s, false
		}
	}
}

func (t *task) take(n notices.Notice) {
	t.ledger.add(n)
	switch n.Kind {
	case notices.Ended:
		if n.Status != 0 && n.Attempt == t.attempt && t.heardOfFailure.IsZero() {
			t.heardOfFailure = time.Now()
		}
		t.Job.Teams.CommandEnded(n.PE)
		t.attendant.commandEnded(n)
	case notices.Signalled:
		if t.relay == nil { // usually every PE is sent the signal, and no command should get it twice
			t.relay = time.After(time.Second)
		}
	case notices.Lost:
		if !t.KeepGoing || t.isLowestSurvivor() {
			t.tell(report{LostPE: n.PE, Loss: fmt.Sprintf("PE %d on %s is lost%s", n.PE, t.Job.Peers.Member(n.PE).Host, t.afterLoss())})
		}
	}
}

func (t *task) isLowestSurvivor() bool {
	for pe := range t.spec.PE {
		if !slices.Contains(t.ledger.lost, pe) {
			return false
		}
	}
	return true
}

func (t *task) forward(s syscall.Signal) {
	if t.signal == 0 && slices.Contains(endingSignals, os.Signal(s)) {
		t.signal = s
		t.attendant.silence()
	}
	if t.pid != 0 {
		_ = unix.Kill(-t.pid, s)
	} else {
		t.shareSignal()
	}
}

// shareSignal passes on an ending signal that this PE has no command left to give to.
// The PE must stay until the other commands end, so without this it would outlast the signal.
func (t *task) shareSignal() {
	if t.signal != 0 {
		t.log.Post(notices.Notice{Subject: notices.Subject{Kind: notices.Signalled, PE: t.spec.PE}, Signal: t.signal})
	}
}

// beginStopping ends the command and what it has started, in the background.
func (t *task) beginStopping() {
	if t.stopped != nil {
		return
	}
	if t.pid != 0 {
		t.attendant.silence()
	}
	list := func() []int { return session(os.Getpid()) }
	if t.Restarts > 0 {
		list = descendants
	}
	stopped, ask := make(chan bool, 1), t.signal == 0
	t.stopped = stopped
	go func() {
		stopped <- endProcesses(list, ask)
		close(stopped)
	}()
}

// takeStep does this PE's share of a step of the restart, and reports whether every PE has done its own.
func (t *task) takeStep(kind notices.Kind, do func() error) bool {
	n := notices.Notice{Subject: t.subject(kind)}
	if err := do(); err != nil {
		n.Status = StatusFailed
		if t.wanted.Err() == nil {
			t.tell(report{Problem: fmt.Sprintf("the job cannot restart: %v", err)})
		}
	}
	t.log.Post(n)
	s, ok := t.await(kind)
	return ok && s.failure == nil
}

func (t *task) stop() error {
	t.beginStopping()
	if !<-t.stopped {
		return fmt.Errorf("a process of PE %d does not end, even with SIGKILL", t.spec.PE)
	}
	t.Mount.AwaitReleases(t.wanted)
	return t.Job.PrepareRestart(t.wanted)
}

func (t *task) clear() error {
	return t.Job.Restart(t.wanted, t.attempt+1, t.spec.HasBacking())
}
