// Package fs shows a job as a file system: it says what each path means. docs/tree.md says
// what users see, and package fuseloop carries the kernel's requests here.
//
// Nothing is cached: files use passthrough to the memory itself, or direct I/O.
package fs

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/fs/fuseloop"
	"shmemfs/job"
	"shmemfs/job/state"
)

// Options configure a mount.
type Options struct {
	Source     string
	Dir        string // absolute, with no symbolic links
	ReadOnly   bool
	AllowOther bool
	NoExec     bool
	UID, GID   uint32
	Mode       uint32 // the permissions of a segment file
	Spin       time.Duration
	Log        *slog.Logger
	// Details are added to the status file.
	Details func() map[string]string
}

// Mount is a file system that is being served.
type Mount struct {
	mount *fuseloop.Mount
	tree  *tree
}

// New mounts a job and serves it. A dead shmemfs mount at the directory is cleared away first.
func New(j *job.Job, o Options) (*Mount, error) {
	where := fuseloop.MountOptions{Source: o.Source, Dir: o.Dir, ReadOnly: o.ReadOnly, AllowOther: o.AllowOther, NoExec: o.NoExec}
	t := newTree(j, o)
	t.awaitRevocations()
	j.DescribeLinesWith(t.ctlLines)
	mount, err := fuseloop.NewMount(t, where, fuseloop.Options{Spin: o.Spin, Log: o.Log})
	if err != nil {
		return nil, err
	}
	j.RMA.AwaitClosesWith(mount.AwaitReleases)
	return &Mount{mount, t}, nil
}

// Done is closed when the file system has been unmounted.
func (m *Mount) Done() <-chan struct{} { return m.mount.Life().Done() }

// AwaitReleases blocks until the files that processes have closed have been released, or for about 500 ms.
func (m *Mount) AwaitReleases(ctx context.Context) { m.mount.AwaitReleases(ctx) }

// Detach takes the mount out of the directory tree and stops serving it, even if files are open.
func (m *Mount) Detach() error { return m.mount.Detach() }

// Close waits for the requests in progress. It follows Detach.
func (m *Mount) Close() { m.mount.Close() }

// CheckMount fails unless dir is a live shmemfs mount.
func CheckMount(dir string) error {
	var info unix.Statfs_t
	switch err := unix.Statfs(dir, &info); {
	case errors.Is(err, unix.ENOTCONN):
		return fmt.Errorf("the daemon of %s has died: mount it again, or unmount it", dir)
	case err != nil:
		return &os.PathError{Op: "find the mount", Path: dir, Err: err}
	case info.Type != unix.FUSE_SUPER_MAGIC || info.Files != state.MostSegments:
		return fmt.Errorf("%s is not a shmemfs mount: `findmnt -t %s` lists them", dir, fuseloop.Type)
	}
	return nil
}
