package tcp

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/spin"
)

// socket is a TCP connection taken out of Go's poller, which would wake a second
// thread for every packet. One goroutine uses it; any may interrupt it.
type socket struct {
	net.Conn // the original, which is closed and only gives the addresses
	spin     time.Duration
	timeout  time.Duration // for each stretch without progress; 0 is none
	unsent   []byte
	readSpin spin.Adaptive
	request  context.Context // of the call that is using the socket; its end makes reads and writes fail

	mu sync.Mutex // keeps interrupt off a closed descriptor
	fd int
}

// recordBatch is how many bytes of TLS records go out in one system call. The
// peer decrypts one batch while this end encrypts the next.
const recordBatch = 64 << 10

// errStopped is the error of a socket whose request was given up.
var errStopped = errors.New("the request was given up")

// stopCheck is how often a sleeping request looks at its context. Being woken by the
// context instead would cost every request an allocation, however short it was.
const stopCheck = 40 * time.Millisecond

// duplicate gives conn's connection a second descriptor. The caller then closes conn.
func duplicate(conn net.Conn, options Options) (*socket, error) {
	withFd, ok := conn.(syscall.Conn)
	if !ok {
		return nil, errors.New("the stream is not over a socket")
	}
	raw, err := withFd.SyscallConn()
	if err != nil {
		return nil, err
	}
	s := &socket{Conn: conn, spin: options.Spin, timeout: options.Timeout, request: context.Background()}
	var dupErr error
	if err := raw.Control(func(fd uintptr) { s.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) }); err != nil || dupErr != nil {
		return nil, errors.Join(err, dupErr)
	}
	return s, nil
}

func (s *socket) Read(p []byte) (int, error) {
	if s.request.Err() != nil {
		return 0, errStopped
	}
	n, code := spin.Read(s.fd, p, 0)
	if code == unix.EAGAIN {
		defer s.readSpin.Record(time.Now(), s.spin)
		n, code = spin.Read(s.fd, p, s.readSpin.Budget(s.spin))
	}
	for ; ; n, code = spin.Read(s.fd, p, 0) {
		switch {
		case code == 0 && n == 0:
			return 0, io.EOF
		case code == 0:
			return n, nil
		case code != unix.EAGAIN:
			return 0, socketError(code)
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
		if s.request.Err() != nil {
			return errStopped
		}
		n, code := spin.Write(s.fd, head, body, s.spin)
		if code == unix.EAGAIN {
			if err := s.sleep(unix.POLLOUT); err != nil {
				return err
			}
		} else if code != 0 {
			return socketError(code)
		}
		fromHead := min(n, len(head))
		head, body = head[fromHead:], body[n-fromHead:]
	}
	return nil
}

// socketError tells a fault on the caller's memory from a failure of the connection.
func socketError(code syscall.Errno) error {
	if code == unix.EFAULT {
		return heap.ErrCut
	}
	return code
}

// sleep returns nil once the socket may be ready for event.
func (s *socket) sleep(event int16) error {
	if s.timeout == 0 {
		const holdThread = time.Second
		if ready, err := s.poll(event, holdThread); ready || err != nil {
			return err
		}
		return s.park(event)
	}
	step := stopCheck
	if s.request == context.Background() {
		step = s.timeout
	}
	for left := s.timeout; left > 0; left -= step {
		if ready, err := s.poll(event, min(step, left)); ready || err != nil {
			return err
		}
		if s.request.Err() != nil {
			return errStopped
		}
	}
	return errno.Silent("it", s.timeout)
}

func (s *socket) poll(event int16, limit time.Duration) (ready bool, err error) {
	remaining := unix.NsecToTimespec(int64(limit))
	for {
		n, err := unix.Ppoll([]unix.PollFd{{Fd: int32(s.fd), Events: event}}, &remaining, nil)
		if !errors.Is(err, unix.EINTR) { // after which the kernel has updated remaining
			return n > 0, err
		}
	}
}

// park waits in Go's poller, so that an idle connection holds no thread.
func (s *socket) park(event int16) error {
	fd, err := unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil // with no descriptor to spare, the caller goes on polling in its own thread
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
