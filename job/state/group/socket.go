package group

import (
	"errors"
	"net"
	"runtime"
	"syscall"
	"time"

	"shmemfs/internal/spin"
)

// pollingSocket polls for a while before a read sleeps. A change is a quick exchange of
// several messages, and waking a thread for each would take longer than the work.
type pollingSocket struct {
	net.Conn
	raw    syscall.RawConn
	budget time.Duration // only the reader uses it
}

func (s *pollingSocket) wrap(conn net.Conn) (_ net.Conn, err error) {
	withFd, ok := conn.(syscall.Conn)
	if !ok {
		return nil, errors.New("the stream is not over a socket")
	}
	s.Conn = conn
	s.raw, err = withFd.SyscallConn()
	return s, err
}

func (s *pollingSocket) Read(p []byte) (n int, err error) {
	if s.budget > 0 {
		runtime.Gosched() // The goroutines that the last message woke are waiting for this thread.
		_ = s.raw.Control(func(fd uintptr) { n, _ = spin.Read(int(fd), p, s.budget) })
	}
	if n > 0 {
		return n, nil
	}
	return s.Conn.Read(p)
}
