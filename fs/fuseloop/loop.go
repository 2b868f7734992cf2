package fuseloop

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"shmemfs/internal/errno"
	"shmemfs/internal/proc"
)

// Options configure a loop.
type Options struct {
	Spin time.Duration // how long the reader polls before it sleeps
	Log  *slog.Logger
}

// Loop serves one FUSE connection.
type Loop struct {
	device   int
	handler  Handler
	protocol *fuse.ProtocolServer
	spin     time.Duration
	log      *slog.Logger

	life      context.Context
	end       context.CancelFunc
	running   sync.WaitGroup
	unmounted atomic.Bool

	wakers
	releases releases
	backlog  backlog

	lastBatchWasQuick        atomic.Bool
	batches, batchedRequests atomic.Int64

	// Only the reader uses these.
	lastCaller    proc.Thread
	unreadRequest []byte        // read while gathering a batch that it could not join
	deferred      uint64        // the last request for which Defer was called
	onReader      atomic.Uint64 // the request that the reader is handling itself
	mustWait      uint64        // the last LOOKUP that was told that it may not block

	closing sync.RWMutex // for the senders that Close does not wait for
	closed  bool

	rolesMu   sync.Mutex
	hasReader bool
	sleepers  int

	workersMu sync.Mutex
	workers   map[*worker]bool
}

// Serve answers the kernel's INIT on device, and serves the requests that follow in the
// background. If it succeeds, the loop owns the descriptor.
func Serve(device int, handler Handler, options Options) (*Loop, error) {
	l := &Loop{device: device, handler: handler, spin: options.Spin, log: options.Log, workers: map[*worker]bool{}}
	l.life, l.end = context.WithCancel(context.Background())
	l.protocol = fuse.NewProtocolServer(handler, &fuse.MountOptions{
		MaxWrite:           LargestTransfer,
		MaxBackground:      4096, // RELEASE counts as background work, and must not be held back
		DisableXAttrs:      true,
		DisableReadDirPlus: true,
		EnableLocks:        true,
		// Without KILLPRIV_V2, each passthrough write would ask for an attribute first.
		ExtraCapabilities: fuse.CAP_ATOMIC_O_TRUNC | fuse.CAP_HANDLE_KILLPRIV_V2,
		Logger:            slog.NewLogLogger(options.Log.Handler(), slog.LevelDebug),
		PanicHandler:      func(problem any) fuse.Status { panic(problem) },
	})
	err := l.openWakers()
	if err == nil {
		err = l.answerInit()
	}
	if err == nil {
		err = unix.SetNonblock(device, true)
	}
	if err != nil {
		l.end()
		l.closeWakers()
		return nil, fmt.Errorf("start FUSE: %w", err)
	}
	l.Go(l.work)
	return l, nil
}

func (l *Loop) answerInit() error {
	w, err := newWorker(l)
	if err != nil {
		return err
	}
	defer w.close()
	n, err := unix.Read(l.device, w.in)
	for errors.Is(err, unix.EINTR) {
		n, err = unix.Read(l.device, w.in)
	}
	if err != nil {
		return err
	}
	reply := w.delegate(w.in[:n])
	if len(reply) <= outHeaderSize {
		return errors.New("the kernel's version of the protocol is not supported")
	}
	if _, err := unix.Write(l.device, reply); err != nil {
		return err
	}
	l.handler.Start(l, view[fuse.InitOut](w.out[outHeaderSize:]).Flags64())
	return nil
}

// Life ends when the loop stops, because of Stop or because the mount has gone.
func (l *Loop) Life() context.Context { return l.life }

// Go runs work that outlasts a request. Close waits for it, so it must end when Life does.
func (l *Loop) Go(work func()) { l.running.Go(work) }

// Context returns the context of a request that go-fuse has given to the handler.
// The requests that must not block have none of their own, and get Life.
func (l *Loop) Context(header *fuse.InHeader) context.Context {
	if c := l.find(header.Unique); c != nil {
		return c.source.Context()
	}
	return l.life
}

// Status turns a handler's error into the errno of its reply. The message would be lost, so it is logged.
func (l *Loop) Status(err error) fuse.Status {
	if err == nil {
		return fuse.OK
	}
	l.log.Debug("a request failed", "error", err)
	code := errno.Of(err)
	if code == syscall.EINTR && l.life.Err() != nil { // no signal did this, and a retry cannot succeed
		code = syscall.ENOTCONN
	}
	return fuse.Status(code)
}

// Batches returns how many batches there have been, and how many requests they held in all.
func (l *Loop) Batches() (batches, requests int64) { return l.batches.Load(), l.batchedRequests.Load() }

// Stop ends Life and every request's context, and reads no more requests.
func (l *Loop) Stop() {
	l.end()
	raise(l.stopEvent)
}

// Close waits for the handlers that are running, and closes the device. It follows Stop.
func (l *Loop) Close() {
	l.running.Wait()
	l.closeWakers()
	l.closing.Lock()
	defer l.closing.Unlock()
	l.closed = true
	_ = unix.Close(l.device)
}

func (l *Loop) fail(err error) {
	l.log.Error("the FUSE device failed", "error", err)
	l.Stop()
}

// find returns nil if the request is not in progress.
func (l *Loop) find(unique uint64) *call {
	l.workersMu.Lock()
	defer l.workersMu.Unlock()
	for w := range l.workers {
		if w.call.unique.Load() == unique {
			return &w.call
		}
		if b := w.batch.Load(); b != nil {
			if c := b.find(unique); c != nil {
				return c
			}
		}
	}
	return nil
}
