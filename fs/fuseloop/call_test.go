package fuseloop_test

import (
	"context"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/fs/fuseloop"
	"shmemfs/fs/fuseloop/fusetest"
	"shmemfs/internal/block"
	"shmemfs/internal/interrupt"
	"shmemfs/internal/proc/proctest"
)

// pastAbandonment is longer than the loop takes to answer a caller that it abandons.
const pastAbandonment = 900 * time.Millisecond

// stuck is a write whose handler ignores its context, as one that waits for a silent PE does.
type stuck struct {
	*fusetest.Request
	kernel *fusetest.Kernel
	ctx    context.Context
	finish chan struct{}
}

func startStuck(t *testing.T, caller int, repeatable bool) *stuck {
	s, began := &stuck{finish: make(chan struct{})}, make(chan context.Context, 1)
	h := &handler{}
	h.onWrite = func(ctx context.Context, data []byte) error {
		if string(data) != "stuck" {
			return ctx.Err()
		}
		if repeatable {
			fuseloop.MarkRepeatable(ctx)
		}
		began <- ctx
		return block.Until(h.loop.Life(), s.finish)
	}
	s.kernel = start(t, h)
	s.Request = write(s.kernel, caller, 0, "stuck")
	s.ctx = receive(t, began)
	return s
}

// ended counts the stages that have ended.
func (s *stuck) ended() (count int) {
	for _, stage := range []context.Context{s.ctx, interrupt.Terminated(s.ctx), interrupt.Abandoned(s.ctx)} {
		if stage.Err() != nil {
			count++
		}
	}
	return count
}

func TestEachLaterSignalMovesTheStageOn(t *testing.T) {
	t.Parallel()
	caller := proctest.Stopped(t)
	s := startStuck(t, caller, false)
	proctest.Signal(t, caller, syscall.SIGWINCH)
	s.Interrupt() // the only one that the kernel sends
	time.Sleep(50 * time.Millisecond)
	expect(t, "stages ended by SIGWINCH", s.ended(), 0)

	proctest.Signal(t, caller, syscall.SIGALRM)
	receive(t, s.ctx.Done())
	expect(t, "stages ended by SIGALRM", s.ended(), 1)

	proctest.Signal(t, caller, syscall.SIGINT)
	receive(t, interrupt.Terminated(s.ctx).Done())
	expect(t, "a living caller was answered", s.AnsweredWithin(pastAbandonment), false)
	expect(t, "stages ended by SIGINT", s.ended(), 2)

	killed := time.Now()
	proctest.Signal(t, caller, syscall.SIGKILL)
	expect(t, "the write", s.Errno(), syscall.EINTR)
	expect(t, "stages ended by SIGKILL", s.ended(), 3)
	if took := time.Since(killed); took < 650*time.Millisecond {
		t.Errorf("the handler was given only %v", took)
	}

	close(s.finish) // its reply must be dropped, and no later request may inherit its context
	for range 20 {
		expect(t, "a later write", write(s.kernel, 1, 0, "next").Errno(), 0)
	}
}

func TestARepeatableRequestIsAbandonedForAnySignal(t *testing.T) {
	t.Parallel()
	caller := proctest.Stopped(t)
	s := startStuck(t, caller, true)
	proctest.Signal(t, caller, syscall.SIGALRM)
	s.Interrupt()
	expect(t, "the write", s.Errno(), syscall.EINTR)
	expect(t, "stages ended", s.ended(), 3)
}

func TestAHandlerThatReturnsWhenAbandonedGivesItsOwnReply(t *testing.T) {
	t.Parallel()
	k := start(t, &handler{onWrite: func(ctx context.Context, _ []byte) error {
		<-interrupt.Abandoned(ctx).Done()
		return syscall.EHOSTDOWN
	}})
	caller := proctest.Stopped(t)
	request := write(k, caller, 0, "x")
	proctest.Signal(t, caller, syscall.SIGKILL)
	request.Interrupt()
	expect(t, "the write", request.Errno(), syscall.EHOSTDOWN)
}

func TestAnOpenIsNeverAbandoned(t *testing.T) {
	t.Parallel()
	finish := make(chan struct{})
	k := start(t, &handler{onOpen: func(ctx context.Context) { _ = block.Until(interrupt.Abandoned(ctx), finish) }})
	caller := proctest.Stopped(t)
	request := fusetest.Send(k, fusetest.Open, fuse.OpenIn{InHeader: fusetest.From(caller, 2)}, nil)
	proctest.Signal(t, caller, syscall.SIGKILL)
	request.Interrupt()
	expect(t, "it was answered", request.AnsweredWithin(pastAbandonment), false)
	close(finish)
	expect(t, "the open", request.Errno(), 0)
}

func TestASlowFlushEndsOnlyIfItsCallerIsSignalled(t *testing.T) {
	t.Parallel()
	k := start(t, &handler{onFlush: func(ctx context.Context) error {
		stop := fuseloop.WatchIfSlow(ctx)
		defer stop()
		return block.Until(ctx, nil)
	}})
	flush := func(caller int) *fusetest.Request {
		return fusetest.Send(k, fusetest.Flush, fuse.FlushIn{InHeader: fusetest.From(caller, 2)}, nil)
	}
	killed := proctest.Stopped(t)
	proctest.Signal(t, killed, syscall.SIGKILL)
	unseen := flush(0)
	expect(t, "a killed process's flush, with no INTERRUPT", flush(killed).Errno(), syscall.EINTR)
	expect(t, "an unseen caller was answered", unseen.AnsweredWithin(300*time.Millisecond), false)
	unseen.Interrupt()
	expect(t, "an unseen caller's flush, after an INTERRUPT", unseen.Errno(), syscall.EINTR)
}

func TestAnUnseenCallerIsFreedButNotInvitedToRepeat(t *testing.T) {
	t.Parallel()
	once, repeatable := startStuck(t, 0, false), startStuck(t, 0, true)
	once.Interrupt()
	repeatable.Interrupt()
	expect(t, "a request that must not be repeated", once.Errno(), syscall.ECANCELED)
	expect(t, "a repeatable one", repeatable.Errno(), syscall.EINTR)
}
