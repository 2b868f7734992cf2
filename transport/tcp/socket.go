package tcp

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/internal/errno"
	"shmemfs/internal/spin"
)

// socket is a TCP connection taken out of Go's poller, which would wake a second
// thread for every packet. One goroutine uses it; any may interrupt it.
type socket struct {
	net.Conn // closed; it only remembers the addresses
	spin     time.Duration
	timeout  time.Duration // for each stretch without progress; 0 is none
	unsent   []byte
	habit    spin.Habit // of reads

	mu sync.Mutex // keeps interrupt off a closed descriptor
	fd int
}

// recordBatch is how many bytes of TLS records go out in one system call. The
// peer decrypts one batch while this end encrypts the next.
const recordBatch = 64 << 10

func takeOver(conn net.Conn, options Options) (*socket, error) {
	withFd, ok := conn.(syscall.Conn)
	if !ok {
		return nil, errors.New("the stream is not over a socket")
	}
	raw, err := withFd.SyscallConn()
	if err != nil {
		return nil, err
	}
	s := &socket{Conn: conn, spin: options.Spin, timeout: options.Timeout}
	var dupErr error
	if err := raw.Control(func(fd uintptr) { s.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) }); err != nil || dupErr != nil {
		return nil, errors.Join(err, dupErr)
	}
	_ = conn.Close()
	return s, nil
}

func (s *socket) Read(p []byte) (int, error) {
	n, code := spin.Read(s.fd, p, 0)
	if code == unix.EAGAIN {
		defer s.habit.Note(time.Now(), s.spin)
		n, code = spin.Read(s.fd, p, s.habit.Budget(s.spin))
	}
	for ; ; n, code = spin.Read(s.fd, p, 0) {
		switch {
		case code == 0 && n == 0:
			return 0, io.EOF
		case code == 0:
			return n, nil
		case code != unix.EAGAIN:
			return 0, code
		}
		if err := s.sleep(unix.POLLIN); err != nil {
			return 0, err
		}
	}
}

// Write takes TLS records, and holds them until there is a batch or a flush.
func (s *socket) Write(p []byte) (int, error) {
	if len(s.unsent)+len(p) < recordBatch {
		s.unsent = append(s.unsent, p...)
		return len(p), nil
	}
	return len(p), s.flush(p)
}

func (s *socket) flush(last []byte) error {
	err := s.send(s.unsent, last)
	s.unsent = s.unsent[:0]
	return err
}

func (s *socket) send(head, body []byte) error {
	for len(head)+len(body) > 0 {
		n, code := spin.Write(s.fd, head, body, s.spin)
		if code == unix.EAGAIN {
			if err := s.sleep(unix.POLLOUT); err != nil {
				return err
			}
		} else if code != 0 {
			return code
		}
		fromHead := min(n, len(head))
		head, body = head[fromHead:], body[n-fromHead:]
	}
	return nil
}

func (s *socket) sleep(event int16) error {
	const holdThread = time.Second
	limit := s.timeout
	if limit == 0 {
		limit = holdThread
	}
	for remaining := unix.NsecToTimespec(int64(limit)); ; {
		ready, err := unix.Ppoll([]unix.PollFd{{Fd: int32(s.fd), Events: event}}, &remaining, nil)
		switch {
		case errors.Is(err, unix.EINTR): // the kernel has updated remaining
		case err != nil || ready > 0:
			return err
		case s.timeout == 0:
			return s.park(event)
		default:
			return errno.Silent("it", s.timeout)
		}
	}
}

// park waits in Go's poller, so that an idle connection holds no thread.
func (s *socket) park(event int16) error {
	fd, err := unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil // out of descriptors: the caller polls again
	}
	file := os.NewFile(uintptr(fd), "idle socket")
	defer func() { _ = file.Close() }()
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	wait := raw.Read
	if event == unix.POLLOUT {
		wait = raw.Write
	}
	return wait(func(uintptr) bool {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: event}}, 0)
		return ready != 0
	})
}

// interrupt makes blocked and later calls fail.
func (s *socket) interrupt() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fd >= 0 {
		_ = unix.Shutdown(s.fd, unix.SHUT_RDWR)
	}
}

func (s *socket) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	fd := s.fd
	s.fd = -1
	return unix.Close(fd)
}
