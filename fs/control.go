package fs

import (
	"context"
	"sync/atomic"

	"shmemfs/fs/ctl"
	"shmemfs/internal/proc"
)

// control is an open ctl file. It ignores offsets. The worker reads its replies itself.
type control struct {
	inert
	tree    *tree
	session *ctl.Session

	opener   proc.Thread
	writer   atomic.Uint32 // the last one
	position atomic.Int64
}

func (c *control) write(w *worker, data []byte, off int64) (int, error) {
	c.tree.loop.releases.wait()
	n, err := c.session.Write(w.ctx, data)
	c.writer.Store(uint32(w.caller))
	c.position.Store(off + int64(n))
	return n, err
}

// flush runs a last line that has no newline. A shell also closes duplicates in the
// middle of a line, so that waits until its writers have let go of the file.
func (c *control) flush(w *worker, _ uint64) error {
	if !c.session.Unfinished() {
		return nil
	}
	writer := proc.Thread(c.writer.Load())
	if writer.Killed() {
		c.session.Discard() // it may be half a number
		return nil
	}
	for _, thread := range []proc.Thread{c.opener, writer, w.caller} {
		if thread == 0 || thread.Holds(node{kind: ctlFile}.inode(), c.position.Load()) {
			return nil
		}
	}
	if w.caller.Exiting() {
		return c.finishUnattended()
	}
	return c.finish(w.ctx)
}

func (c *control) release() {
	if c.session.Unfinished() {
		if err := c.finishUnattended(); err != nil {
			c.tree.options.Log.Warn("a last line with no newline failed", "error", err)
		}
	}
}

// finishUnattended sets a limit, since no signal can end the line.
func (c *control) finishUnattended() error {
	ctx, cancel := context.WithTimeout(c.tree.loop.life, c.tree.job.Timeout())
	defer cancel()
	return c.finish(ctx)
}

func (c *control) finish(ctx context.Context) error {
	defer c.session.Discard()
	_, err := c.session.Write(ctx, []byte{'\n'})
	return err
}
