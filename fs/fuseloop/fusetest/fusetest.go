// Package fusetest plays the kernel's side of a FUSE connection over a socket pair, so that
// a loop and its handler can be tested with no mount and no privilege.
package fusetest

import (
	"encoding/binary"
	"log/slog"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"shmemfs/fs/fuseloop"
)

// Opcode is the number of a kind of request.
type Opcode uint32

// The requests that tests send.
const (
	Lookup    Opcode = 1
	Forget    Opcode = 2
	GetAttr   Opcode = 3
	SetAttr   Opcode = 4
	Readlink  Opcode = 5
	Unlink    Opcode = 10
	Open      Opcode = 14
	Read      Opcode = 15
	Write     Opcode = 16
	Release   Opcode = 18
	Flush     Opcode = 25
	OpenDir   Opcode = 27
	ReadDir   Opcode = 28
	Create    Opcode = 35
	Interrupt Opcode = 36
	Fallocate Opcode = 43

	initialize Opcode = 26
)

// Patience is how long a test waits for something that should happen at once.
const Patience = 10 * time.Second

const replyHeaderSize = 16

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Encode makes a request of in, which is one of go-fuse's structures that start with an InHeader.
func Encode[In any](t testing.TB, opcode Opcode, unique uint64, in In, payload []byte) []byte {
	t.Helper()
	request, err := binary.Append(nil, binary.NativeEndian, in)
	must(t, err)
	request = append(request, payload...)
	binary.NativeEndian.PutUint32(request, uint32(len(request)))
	binary.NativeEndian.PutUint32(request[4:], uint32(opcode))
	binary.NativeEndian.PutUint64(request[8:], unique)
	return request
}

// Connect serves a handler until the test ends, and returns the kernel's end of the connection.
func Connect(t testing.TB, handler fuseloop.Handler) (socket int, loop *fuseloop.Loop) {
	t.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	t.Cleanup(func() { _ = unix.Close(pair[0]) })
	_, err = unix.Write(pair[0], Encode(t, initialize, 1, fuse.InitIn{Major: 7, Minor: 38}, nil))
	must(t, err)
	loop, err = fuseloop.Serve(pair[1], handler, fuseloop.Options{Log: slog.New(slog.DiscardHandler)})
	must(t, err)
	t.Cleanup(func() {
		loop.Stop()
		loop.Close()
	})
	_, err = unix.Read(pair[0], make([]byte, 4096))
	must(t, err)
	return pair[0], loop
}

// Kernel sends requests and matches the replies to them.
type Kernel struct {
	Loop *fuseloop.Loop
	// Notices gets the body of each message that answers no request.
	Notices chan []byte

	t      testing.TB
	socket int

	mu         sync.Mutex
	lastUnique uint64
	pending    map[uint64]*Request
}

// Start serves a handler until the test ends. The test fails if a request is answered twice.
func Start(t testing.TB, handler fuseloop.Handler) *Kernel {
	t.Helper()
	k := &Kernel{t: t, Notices: make(chan []byte, 100), lastUnique: 1, pending: map[uint64]*Request{}}
	k.socket, k.Loop = Connect(t, handler)
	var receiving sync.WaitGroup
	receiving.Go(k.receive)
	t.Cleanup(func() {
		k.Loop.Stop()
		_ = unix.Shutdown(k.socket, unix.SHUT_RD)
		receiving.Wait()
	})
	return k
}

func (k *Kernel) receive() {
	buffer := make([]byte, 1<<17)
	for {
		n, err := unix.Read(k.socket, buffer)
		if err == unix.EINTR {
			continue
		}
		var header fuse.OutHeader
		if _, err := binary.Decode(buffer[:max(n, 0)], binary.NativeEndian, &header); err != nil {
			return
		}
		body := slices.Clone(buffer[replyHeaderSize:n])
		k.mu.Lock()
		r := k.pending[header.Unique]
		delete(k.pending, header.Unique)
		k.mu.Unlock()
		switch {
		case int(header.Length) != n:
			k.t.Errorf("a reply of %d bytes says that it has %d", n, header.Length)
		case header.Unique == 0:
			k.Notices <- body
		case r == nil:
			k.t.Errorf("request %d was answered twice", header.Unique)
		default:
			r.code, r.body = syscall.Errno(-header.Status), body
			close(r.done)
		}
	}
}

// Request is a request that has been sent.
type Request struct {
	kernel *Kernel
	unique uint64
	done   chan struct{}
	code   syscall.Errno
	body   []byte
}

// Send sends a request as Encode makes it, and does not wait for the reply.
func Send[In any](k *Kernel, opcode Opcode, in In, payload []byte) *Request {
	k.t.Helper()
	k.mu.Lock()
	k.lastUnique++
	r := &Request{kernel: k, unique: k.lastUnique, done: make(chan struct{})}
	k.pending[r.unique] = r
	k.mu.Unlock()
	_, err := unix.Write(k.socket, Encode(k.t, opcode, r.unique, in, payload))
	must(k.t, err)
	return r
}

// From makes the header of a request from a thread about a node.
func From(thread int, node uint64) fuse.InHeader {
	return fuse.InHeader{NodeId: node, Caller: fuse.Caller{Pid: uint32(thread)}}
}

// Interrupt says that the request's caller has got a signal.
func (r *Request) Interrupt() { Send(r.kernel, Interrupt, fuse.InterruptIn{Unique: r.unique}, nil) }

// AnsweredWithin reports whether the reply has come, or comes within d.
func (r *Request) AnsweredWithin(d time.Duration) bool {
	select {
	case <-r.done:
	case <-time.After(d):
	}
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

// Errno waits for the reply, and returns 0 if the request succeeded.
func (r *Request) Errno() syscall.Errno {
	r.kernel.t.Helper()
	if !r.AnsweredWithin(Patience) {
		r.kernel.t.Fatalf("request %d was never answered", r.unique)
	}
	return r.code
}

// Bytes waits for the reply, which must be a success.
func (r *Request) Bytes() []byte {
	r.kernel.t.Helper()
	if code := r.Errno(); code != 0 {
		r.kernel.t.Fatalf("request %d failed: %v", r.unique, code)
	}
	return r.body
}

// Result is Bytes as one of go-fuse's structures.
func Result[Out any](r *Request) (out Out) {
	r.kernel.t.Helper()
	_, err := binary.Decode(r.Bytes(), binary.NativeEndian, &out)
	must(r.kernel.t, err)
	return out
}

// CountAllocations returns how much the process allocates to answer requests that arrive together.
// socket comes from Connect, and each request must succeed.
func CountAllocations(t testing.TB, socket int, requests ...[]byte) float64 {
	t.Helper()
	reply := make([]byte, 1<<17)
	exchange := func() {
		for _, request := range requests {
			if _, err := unix.Write(socket, request); err != nil {
				t.Fatal(err)
			}
		}
		for range requests {
			_, err := unix.Read(socket, reply)
			if status := int32(binary.NativeEndian.Uint32(reply[4:])); err != nil || status != 0 {
				t.Fatalf("got status %d and error %v", status, err)
			}
		}
	}
	// A new worker allocates, and may start at any time, so the best of a few counts is the true one.
	count := testing.AllocsPerRun(200, exchange)
	for tries := 1; count > 0 && tries < 10; tries++ {
		count = testing.AllocsPerRun(200, exchange)
	}
	return count
}
