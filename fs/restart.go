package fs

import (
	"crypto/sha256"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// Revoking descriptors takes about as long as starting a daemon, so a PE that restarts on the
// same host waits for it. A mount that may have descriptors of another PE's memory listens on an
// abstract socket, and closes it when it has revoked them. Nothing is ever accepted or sent: a
// connection just stays in the backlog until then.

// longestRevocation bounds the wait, since the mount that has the descriptors may be stopped.
const longestRevocation = 2 * time.Second

func revocationAddress(source string, owner, holder int) *unix.SockaddrUnix {
	sum := sha256.Sum256([]byte(source))
	return &unix.SockaddrUnix{Name: fmt.Sprintf("@shmemfs/revoke/%x/%d/%d", sum[:12], owner, holder)}
}

func newUnixSocket() (int, error) {
	return unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
}

// delayRestart makes a new daemon for the PE owner wait until allow is called.
func (t *tree) delayRestart(owner int) (allow func()) {
	fd, err := newUnixSocket()
	if err == nil {
		err = unix.Bind(fd, revocationAddress(t.options.Source, owner, t.job.Peers.PE()))
	}
	if err == nil {
		err = unix.Listen(fd, 16)
	}
	if err != nil {
		t.options.Log.Warn("if this PE restarts, it will not wait for old descriptors to be revoked", "pe", owner, "error", err)
	}
	return func() { _ = unix.Close(fd) }
}

// awaitRevocations waits until no mount on this host has descriptors of this PE's earlier memory.
func (t *tree) awaitRevocations() {
	deadline := time.Now().Add(longestRevocation)
	for holder := range t.job.Peers.NPEs() {
		if !awaitClosed(revocationAddress(t.options.Source, t.job.Peers.PE(), holder), deadline) {
			t.options.Log.Warn("another PE's mount may still have descriptors of this PE's earlier memory", "pe", holder)
		}
	}
}

// awaitClosed reports false if something still listens on address at the deadline.
func awaitClosed(address *unix.SockaddrUnix, deadline time.Time) bool {
	fd, err := newUnixSocket()
	if err != nil {
		return true // mounting is about to fail for the same reason, and will say so
	}
	defer func() { _ = unix.Close(fd) }()
	if err := unix.Connect(fd, address); err != nil {
		return err != unix.EAGAIN
	}
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(max(time.Until(deadline).Milliseconds(), 0)))
		if err != unix.EINTR {
			return ready > 0
		}
	}
}
