package fs

import (
	"context"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/fs/ctl"
	"shmemfs/fs/fuseloop"
	"shmemfs/internal/proc"
	"shmemfs/job"
)

// control is an open ctl file. It ignores offsets. Its reads go through tree.ReadNow.
type control struct {
	inert
	tree    *tree
	session *ctl.Session
	size    *rememberedSize // nil if replies cannot be read

	opener   proc.Thread
	writer   atomic.Uint32 // the last one
	position atomic.Int64
}

func (t *tree) newControl(readable bool, opener proc.Thread) *control {
	c := &control{tree: t, session: ctl.NewSession(t.job, t.options.Dir, readable), opener: opener}
	c.session.OnFailure(func(f ctl.Failure) {
		t.lines.add(job.FailedLine{Line: c.describe(f.Line, time.Now()), Cause: f.Cause})
		if !readable {
			t.lines.unread(f)
		}
	})
	return c
}

func (c *control) write(ctx context.Context, in *fuse.WriteIn, data []byte) (int, error) {
	c.tree.loop.AwaitReleases(ctx)
	c.writer.Store(in.Pid)
	n, err := c.session.Write(ctx, data)
	c.position.Store(int64(in.Offset) + int64(n))
	if c.size != nil {
		c.size.keepAhead(c.tree.loop, in.NodeId, int64(in.Offset)+int64(n))
	}
	return n, err
}

// readReply never blocks: a reply is either waiting or not there.
func (c *control) readReply(in *fuse.ReadIn, buffer []byte) (int, error) {
	if fuseloop.FillsCache(in) { // the page cache would take a reply and show it at the wrong offset
		return 0, syscall.EINVAL
	}
	return c.session.Read(buffer), nil
}

// flush runs a last line that has no newline. A shell also closes duplicates in the
// middle of a line, so that waits until its writers have let go of the file.
func (c *control) flush(ctx context.Context, in *fuse.FlushIn) error {
	if !c.session.Unfinished() {
		return nil
	}
	writer, closer := proc.Thread(c.writer.Load()), proc.Thread(in.Pid)
	if writer.Killed() {
		c.session.Discard() // it may be half a number
		return nil
	}
	for _, thread := range []proc.Thread{c.opener, writer, closer} {
		if thread == 0 || thread.Holds(node{kind: ctlFile}.inode(), c.position.Load()) {
			return nil
		}
	}
	if closer.Exiting() {
		return c.finishUnattended()
	}
	return c.finish(ctx)
}

func (c *control) release() {
	var err error
	if c.session.Unfinished() {
		err = c.finishUnattended()
	}
	supervised := c.tree.lines.unread(c.session.UnreadFailures()...)
	if err != nil && !supervised {
		c.tree.options.Log.Warn("a last line with no newline failed", "error", err)
	}
}

// finishUnattended sets a limit, since no signal can end the line.
func (c *control) finishUnattended() error {
	ctx, cancel := context.WithTimeout(c.tree.loop.Life(), c.tree.job.Peers.Timeout())
	defer cancel()
	return c.finish(ctx)
}

func (c *control) finish(ctx context.Context) error {
	defer c.session.Discard()
	_, err := c.session.Write(ctx, []byte{'\n'})
	return err
}
