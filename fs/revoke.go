package fs

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"shmemfs/fs/fuseloop"
	"shmemfs/job/rma"
)

// A passthrough descriptor never asks the daemon, so it would go on using the memory of a PE
// that has died. This file revokes such descriptors as soon as the PE's process ends or the PE
// is replaced, but not while it is merely silent.
//
// FUSE has no call for that. But when a LOOKUP returns a node that the kernel already has, with
// another generation, the kernel marks the old inode as bad, and its reads and writes fail with
// EIO. So a child process looks up a hidden name for each node. The kernel does not check for a
// bad inode in splice or mmap, so dead memory is also sealed against writes.

// peerProcess is one life of another PE on this host. The zero value is none.
type peerProcess struct {
	pe          int
	incarnation int64
}

// revokePrefix and a node's id make a name in the root that exists for one lookup.
const revokePrefix = ".revoke-"

// revokeWithOwnerLocked sees to it that b is revoked when the PE that owns file ends.
func (t *tree) revokeWithOwnerLocked(b *backing, file rma.File) error {
	owner := peerProcess{file.PE, file.Incarnation()}
	if !t.backings.watched[owner] {
		process, err := b.memory.OpenOwner()
		if err != nil {
			return fmt.Errorf("watch the process of PE %d: %w", owner.pe, err)
		}
		t.backings.watched[owner] = true
		allowRestart := t.delayRestart(owner.pe)
		t.loop.Go(func() {
			defer allowRestart()
			t.watchOwner(owner, process)
		})
	}
	b.owner = owner
	return nil
}

// watchOwner takes over process, which is a pidfd, or nil if the kernel gave none.
func (t *tree) watchOwner(owner peerProcess, process *os.File) {
	died := make(chan struct{})
	if process != nil {
		defer func() { _ = process.Close() }()
		t.loop.Go(func() {
			if awaitExit(process) == nil {
				close(died)
			}
		})
	}
	for {
		changed := t.job.Peers.Changed()
		if t.job.Peers.Member(owner.pe).Incarnation > owner.incarnation {
			t.revoke(owner, process != nil && hasExited(process.Fd()))
			return
		}
		select {
		case <-changed:
		case <-died:
			t.revoke(owner, true)
			return
		case <-t.loop.Life().Done():
			return
		}
	}
}

// awaitExit fails if the pidfd is closed first.
func awaitExit(process *os.File) error {
	conn, err := process.SyscallConn()
	if err != nil {
		return err
	}
	return conn.Read(hasExited)
}

func hasExited(pidfd uintptr) bool {
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
		if err != unix.EINTR {
			return ready > 0
		}
	}
}

func (t *tree) revoke(owner peerProcess, isDead bool) {
	var nodes []uint64
	var names []string
	t.backings.mu.Lock()
	delete(t.backings.watched, owner)
	for node, b := range t.backings.byNode {
		if b.owner != owner {
			continue
		}
		if isDead {
			_, _ = unix.FcntlInt(b.memory.File().Fd(), unix.F_ADD_SEALS, unix.F_SEAL_FUTURE_WRITE) // it is a memfd of ours, which allows this
		}
		b.owner, t.backings.toRevoke[node] = peerProcess{}, true
		// The second lookup finds nothing, which makes the kernel drop the entry that the first made.
		name := revokePrefix + strconv.FormatUint(node, 10)
		nodes, names = append(nodes, node), append(names, name, name)
	}
	t.backings.mu.Unlock()
	if len(nodes) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(t.loop.Life(), t.job.Peers.Timeout())
	defer cancel()
	err := fuseloop.LookUpInChild(ctx, t.options.Dir, names)
	missed := 0
	for _, node := range nodes {
		if t.takeRevocation(node) {
			missed++
		}
	}
	if missed > 0 && t.loop.Life().Err() == nil {
		t.options.Log.Error("descriptors still read the memory of a PE that has ended: close them", "pe", owner.pe, "descriptors", missed, "dir", t.options.Dir, "error", err)
	}
}

// takeRevocation reports whether a node was still to be revoked.
func (t *tree) takeRevocation(node uint64) bool {
	t.backings.mu.Lock()
	defer t.backings.mu.Unlock()
	pending := t.backings.toRevoke[node]
	delete(t.backings.toRevoke, node)
	return pending
}

// lookUpRevoked answers the child's lookup, and reports whether name was one of its names.
func (t *tree) lookUpRevoked(name string, out *fuse.EntryOut) bool {
	number, hasPrefix := strings.CutPrefix(name, revokePrefix)
	if !hasPrefix {
		return false
	}
	node, err := strconv.ParseUint(number, 10, 64)
	if err != nil || !t.takeRevocation(node) {
		return false
	}
	*out = fuse.EntryOut{NodeId: node, Generation: 1, Attr: fuse.Attr{Ino: node, Mode: unix.S_IFREG, Nlink: 1}}
	return true
}
