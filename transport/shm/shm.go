// Package shm reaches a peer on the same host by mapping its memory. The peer
// hands over each segment's descriptor on a unix socket, to processes of its own
// user that present the segment's random token.
package shm

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/heap"
	"shmemfs/internal/accept"
	"shmemfs/internal/errno"
	"shmemfs/transport"
)

const ipcNamespace = "/proc/self/ns/ipc"

type token [16]byte

type key struct {
	Socket string
	Token  token
	Size   int64

	// System V memory has no descriptor to pass. Its id means something in one namespace only.
	SysV      int
	Namespace string
}

// Transport implements transport.Transport over shared memory.
type Transport struct {
	timeout  time.Duration
	listener net.Listener
	serving  sync.WaitGroup
	stop     context.CancelFunc

	mu       sync.Mutex
	tokens   map[*heap.Segment]token
	segments map[token]*heap.Segment
}

// New starts listening. A peer may be silent for timeout.
func New(timeout time.Duration) (*Transport, error) {
	listener, err := net.Listen("unix", "@shmemfs/memory/"+rand.Text())
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	t := &Transport{timeout: timeout, listener: listener, stop: stop, tokens: map[*heap.Segment]token{}, segments: map[token]*heap.Segment{}}
	t.serving.Go(func() { accept.Each(ctx, listener, func(socket net.Conn) { t.handOver(ctx, socket.(*net.UnixConn)) }) })
	return t, nil
}

// Name implements transport.Transport.
func (*Transport) Name() string { return "shm" }

// Describe implements transport.Transport.
func (*Transport) Describe() string { return "same host" }

// Export implements transport.Transport.
func (t *Transport) Export(s *heap.Segment) (transport.Key, error) {
	if s.File() == nil {
		namespace, err := os.Readlink(ipcNamespace)
		if err != nil {
			return nil, err
		}
		return json.Marshal(key{SysV: s.SysV(), Namespace: namespace})
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	secret, ok := t.tokens[s]
	if !ok {
		_, _ = rand.Read(secret[:])
		t.tokens[s], t.segments[secret] = secret, s
	}
	return json.Marshal(key{Socket: t.listener.Addr().String(), Token: secret, Size: s.Size()})
}

// Revoke implements transport.Transport. Mappings that peers have made live on.
func (t *Transport) Revoke(s *heap.Segment) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.segments, t.tokens[s])
	delete(t.tokens, s)
}

// Serve implements transport.Transport. This transport dials no streams.
func (*Transport) Serve(_ context.Context, stream transport.Stream) { _ = stream.Close() }

// Close implements transport.Transport.
func (t *Transport) Close() {
	t.stop()
	t.serving.Wait()
}

// handOver answers a token with one byte, which carries the descriptor if the token is good.
func (t *Transport) handOver(ctx context.Context, socket *net.UnixConn) {
	defer func() { _ = socket.Close() }()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	var secret token
	if sameUser(socket) != nil || socket.SetDeadline(time.Now().Add(t.timeout)) != nil {
		return
	}
	if _, err := io.ReadFull(socket, secret[:]); err != nil {
		return
	}
	t.mu.Lock()
	s := t.segments[secret]
	t.mu.Unlock()
	var rights []byte
	if s != nil && s.Retain() {
		defer s.Release()
		rights = unix.UnixRights(int(s.File().Fd()))
	}
	_, _, _ = socket.WriteMsgUnix([]byte{0}, rights, nil)
}

func sameUser(socket *net.UnixConn) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	var credErr error
	err = raw.Control(func(fd uintptr) { peer, credErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	err = errors.Join(err, credErr)
	if err == nil && int(peer.Uid) != os.Geteuid() {
		err = fmt.Errorf("the PE runs as user %d, and this one as user %d", peer.Uid, os.Geteuid())
	}
	return err
}

// Connect implements transport.Transport.
func (t *Transport) Connect(ctx context.Context, peer transport.Peer) (transport.Conn, error) {
	k, err := decode(peer.Inbox)
	if err != nil {
		return nil, err
	}
	c := &conn{timeout: t.timeout}
	err = c.withSocket(ctx, k, func(socket *net.UnixConn) error {
		file, err := request(socket, k.Token)
		if err == nil {
			c.inbox, err = heap.MapInbox(file, k.Size)
		}
		if err == nil {
			c.inbox.SetOwner(peerProcess(socket))
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	c.life, c.end = context.WithCancel(context.Background())
	return c, nil
}

func decode(encoded transport.Key) (k key, err error) {
	if json.Unmarshal(encoded, &k) != nil || k.Size < 0 {
		return k, errno.New(unix.EPROTO, "malformed shm memory key")
	}
	return k, nil
}

type conn struct {
	timeout time.Duration
	inbox   *heap.Inbox
	life    context.Context
	end     context.CancelFunc
}

func (c *conn) Attach(encoded transport.Key) (transport.Region, error) {
	k, err := decode(encoded)
	if err != nil {
		return nil, err
	}
	segment, err := c.mapSegment(k)
	if err != nil {
		return nil, err
	}
	segment.CloseWith(c.life)
	return segment, nil
}

func (c *conn) mapSegment(k key) (*heap.Segment, error) {
	if k.Namespace != "" {
		if mine, _ := os.Readlink(ipcNamespace); mine != k.Namespace {
			return nil, errno.New(unix.EACCES, "the PE's System V memory is in another IPC namespace: mount with transport=tcp")
		}
		return heap.AttachSysV(k.SysV, c.inbox)
	}
	file, err := c.fetch(c.life, k)
	if err != nil {
		return nil, err
	}
	return heap.Map(file, k.Size, c.inbox)
}

func (c *conn) Close() {
	c.end()
	c.inbox.Close()
}

func (c *conn) fetch(ctx context.Context, k key) (file *os.File, err error) {
	err = c.withSocket(ctx, k, func(socket *net.UnixConn) error {
		file, err = request(socket, k.Token)
		return err
	})
	return file, err
}

func (c *conn) withSocket(ctx context.Context, k key, use func(*net.UnixConn) error) error {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	socket, err := new(net.Dialer).DialContext(ctx, "unix", k.Socket)
	if errno.IsOutOfDescriptors(err) {
		return errno.ExplainDescriptors(err)
	} else if err != nil {
		return transport.Lost(err)
	}
	defer func() { _ = socket.Close() }()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	return use(socket.(*net.UnixConn))
}

// peerProcess returns a pidfd for the other end of a socket, or nil if the kernel gives none, as before Linux 6.5.
func peerProcess(socket *net.UnixConn) (pidfd *os.File) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if number, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PEERPIDFD); err == nil {
				pidfd = os.NewFile(uintptr(number), "a PE's process")
			}
		})
	}
	return pidfd
}

func request(socket *net.UnixConn, secret token) (*os.File, error) {
	if err := sameUser(socket); err != nil {
		return nil, err
	}
	// If this fails, the peer has hung up. The read then finds out why.
	_, _ = socket.Write(secret[:])
	answer, control := make([]byte, len(accept.NoDescriptor)), make([]byte, unix.CmsgSpace(4))
	_, n, flags, _, err := socket.ReadMsgUnix(answer, control)
	switch {
	case err != nil:
		return nil, transport.Lost(err)
	case string(answer) == accept.NoDescriptor:
		return nil, errno.OutOfDescriptors("that PE")
	case flags&unix.MSG_CTRUNC != 0:
		return nil, errno.OutOfDescriptors("this PE")
	case n == 0:
		return nil, heap.ErrStale
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	if err != nil {
		return nil, err
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fds[0]), "a peer's segment"), nil
}
