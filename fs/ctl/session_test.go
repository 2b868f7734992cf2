package ctl

import (
	"context"
	"strings"
	"syscall"
	"testing"
	"time"

	"shmemfs/internal/errno"
	"shmemfs/internal/interrupt"
	"shmemfs/job/jobtest"
)

// descriptor is a session, used as a script would.
type descriptor struct {
	*Session
	t *testing.T
}

func open(t *testing.T, pe *jobtest.PE) descriptor {
	return descriptor{NewSession(pe.Job, "/mnt", true), t}
}

// expect writes text, and checks the errno and that the replies contain want.
func (d descriptor) expect(ctx context.Context, text string, code syscall.Errno, want string) {
	d.t.Helper()
	n, err := d.Write(ctx, []byte(text))
	var replies strings.Builder
	for buffer := make([]byte, 4096); d.replies.waiting() > 0; {
		replies.Write(buffer[:d.Read(buffer)])
	}
	if errno.Of(err) != code || err == nil && n != len(text) || !strings.Contains(replies.String(), want) {
		d.t.Errorf("%q wrote %d bytes, gave %v and replied %q; want %q and %q", text, n, err, replies.String(), code, want)
	}
}

func interrupted(t *testing.T, stage interrupt.Stage, after time.Duration) context.Context {
	s := interrupt.New(t.Context())
	t.Cleanup(s.Close)
	if after == 0 {
		s.EndUpTo(stage, nil)
	} else {
		time.AfterFunc(after, func() { s.EndUpTo(stage, nil) })
	}
	return s.Context()
}

func TestTheLinesOfAFailedWriteRunOnce(t *testing.T) {
	d, ctx := open(t, jobtest.Start(t, 1, 64)[0]), t.Context()
	const text = "add self/heap 0 1\nfetch self/later 0\nadd self/heap 0 10\n"
	d.expect(ctx, text, syscall.ENOENT, `no segment "later"`)
	d.expect(ctx, text, syscall.ENOENT, `no segment "later"`)
	jobtest.Must(t, d.job.Catalogue.Alloc(ctx, "later", 8))
	d.expect(ctx, text+"fetch self/heap 0\n", 0, "0\n11\n")
}

func TestASignalEndsAWaitAndKeepsTheLinesBeforeIt(t *testing.T) {
	d := open(t, jobtest.Start(t, 1, 64)[0])
	const first, second = "add self/heap 0 1\n", "wait self/heap 8 eq 1\n"
	if n, err := d.Write(interrupted(t, interrupt.StageSignalled, 50*time.Millisecond), []byte(first+second)); n != len(first) || err != nil {
		t.Errorf("wrote %d bytes, with %v", n, err)
	}
	d.expect(interrupted(t, interrupt.StageSignalled, time.Millisecond), second, syscall.EINTR, "")
	d.expect(t.Context(), "wait self/heap 0 eq 1 timeout=0\nfetch self/heap 0\n", 0, "1\n")
}

func TestAFailedCollectiveIsNotWrittenAgainByAccident(t *testing.T) {
	pes := jobtest.Start(t, 2, 64)
	early, late, ctx := open(t, pes[0]), open(t, pes[1]), t.Context()
	const line = "barrier timeout=10ms\n"
	early.expect(ctx, line, syscall.ETIMEDOUT, "blank line")
	early.expect(ctx, line, syscall.ETIMEDOUT, "not run again")
	early.expect(ctx, line+line, syscall.ETIMEDOUT, "not run again") // as a buffered file would send it
	early.expect(interrupted(t, interrupt.StageTerminated, 0), line+line+"\r\nbarrier\n", syscall.ECANCELED, "PE 0")

	// That was two collectives, whatever was sent again.
	late.expect(ctx, "barrier\n", syscall.ETIMEDOUT, "on PE 0")
	late.expect(ctx, "\nbarrier\n", syscall.ECANCELED, "on PE 0")
	done := make(chan struct{})
	go func() {
		defer close(done)
		late.expect(ctx, "barrier third\n", 0, "")
	}()
	early.expect(interrupted(t, interrupt.StageSignalled, 0), "barrier third\n", 0, "")
	<-done
}

func TestALineThatTimesOutOverASilentPEIsNotOvertakenOrRepeated(t *testing.T) {
	me := jobtest.Start(t, 2, 64)[0]
	d, other, ctx := open(t, me), open(t, me), t.Context()
	d.expect(ctx, "fetch pe/1/heap 0\n", 0, "0\n")
	_, resume := me.Stall(t, 0)
	const line = "add pe/1/heap 0 1 timeout=10ms\n"
	d.expect(ctx, line, syscall.ETIMEDOUT, "timeout=10ms")
	other.expect(ctx, "fetch pe/1/heap 0 timeout=10ms\n", syscall.ETIMEDOUT, "timeout=10ms")
	resume()
	d.expect(ctx, line, syscall.ETIMEDOUT, "not run again")
	other.expect(ctx, "fetch pe/1/heap 0\n", 0, "1\n")
}

func TestALineWhoseWriterWasToldItFailedIsNotRepeated(t *testing.T) {
	me := jobtest.Start(t, 2, 64)[0]
	d, writer := open(t, me), interrupt.New(t.Context())
	caught, resume := me.Stall(t, 0)
	go func() {
		<-caught
		writer.Close()
		resume()
	}()
	d.expect(writer.Context(), "add pe/1/heap 0 1\n", syscall.ECANCELED, "may have taken effect")
	d.expect(t.Context(), "add pe/1/heap 0 1\n", syscall.ECANCELED, "not run again")
	d.expect(t.Context(), "fetch pe/1/heap 0\n", 0, "1\n")
}
