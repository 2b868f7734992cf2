package fuseloop

import (
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"shmemfs/internal/proc"
	"shmemfs/internal/spin"
)

// worker answers one request or one batch at a time, network round trip and all.
type worker struct {
	loop     *Loop
	isReader bool
	call     call
	batch    atomic.Pointer[requestBatch] // nil until its first
	cpu      cpuFollower

	memory  []byte // mapped, so that only the pages in use cost anything
	in, out []byte

	soleClient bool                // this request and the one before it came from one thread
	onRead     func([]byte, error) // finishRead, bound once so that a read allocates nothing
}

func newWorker(l *Loop) (*worker, error) {
	page := os.Getpagesize()
	half := page + batchRoom + LargestTransfer + page
	memory, err := unix.Mmap(-1, 0, 2*half, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err != nil {
		return nil, err
	}
	_ = unix.Madvise(memory, unix.MADV_NOHUGEPAGE) // a blocked request should hold a page, not 2 MiB
	// The input starts just before a page, so that a write's data starts on one.
	w := &worker{loop: l, memory: memory, in: memory[page-writeInSize : half], out: memory[half:]}
	w.onRead = w.finishRead
	w.call.init(l)
	l.workersMu.Lock()
	defer l.workersMu.Unlock()
	l.workers[w] = true
	return w, nil
}

func (w *worker) close() {
	w.loop.workersMu.Lock()
	delete(w.loop.workers, w)
	w.loop.workersMu.Unlock()
	w.call.source.Close()
	if b := w.batch.Load(); b != nil {
		b.close()
	}
	w.cpu.stat.Close()
	_ = unix.Munmap(w.memory)
}

func (w *worker) stopReading() {
	w.isReader = false
	w.loop.stopReading()
}

// serveNext polls for one request and answers it. The worker must be the reader, and may not be afterwards.
func (w *worker) serveNext() {
	l := w.loop
	n, code := l.read(w.in, l.spin)
	switch {
	case code == unix.ENOENT || code == unix.EINTR: // the request was withdrawn
		return
	case code == unix.ENODEV || code == unix.ECONNABORTED:
		l.unmounted.Store(code == unix.ENODEV)
		l.Stop()
	case code == unix.EAGAIN || l.life.Err() != nil:
	case code != 0:
		l.fail(code)
	case n == 0:
		l.Stop()
	default:
		if request := w.in[:n]; !w.serveAtOnce(request) {
			w.serve(request)
		}
		return
	}
	w.stopReading()
}

// serveAtOnce answers a request that cannot block, and reports whether this was one.
// The worker stays the reader, which saves two system calls.
func (w *worker) serveAtOnce(request []byte) bool {
	switch header := view[fuse.InHeader](request); header.Opcode {
	case opInterrupt:
		unique := view[fuse.InterruptIn](request).Unique
		if c := w.loop.find(unique); c != nil {
			c.watch(unique, true)
		}
		return true
	case opLookup, opGetAttr, opForget, opBatchForget:
		w.loop.onReader.Store(header.Unique)
		reply := w.delegate(request)
		w.loop.onReader.Store(0)
		if header.Unique == w.loop.mustWait {
			return false
		}
		if header.Unique != w.loop.deferred {
			w.send(reply, nil)
		}
		return true
	case opRead:
		in := view[fuse.ReadIn](request)
		buffer := w.in[writeInSize:][:in.Size]
		n, handled, err := w.loop.handler.ReadNow(in, buffer)
		if handled {
			w.send(w.readReply(header.Unique, buffer[:n], err))
		}
		return handled
	}
	return false
}

// serve answers a request that may block. It records the request before it lets another worker
// read, because the next request may be its INTERRUPT, or may have to wait for this RELEASE.
func (w *worker) serve(request []byte) {
	l, header := w.loop, view[fuse.InHeader](request)
	if header.Opcode == opRelease {
		end := l.releases.begin()
		defer end()
	}
	caller := proc.Thread(header.Pid)
	w.soleClient = caller == l.lastCaller && caller != 0
	l.lastCaller = caller
	if !w.soleClient { // for a sole client, looking for a batch would be a wasted system call
		if b := w.gatherBatch(); b != nil {
			w.serveBatch(b)
			return
		}
	}
	w.call.begin(header)
	w.stopReading()
	if l.spin > 0 {
		w.cpu.follow(caller)
	}

	switch ctx := w.call.source.Context(); header.Opcode {
	case opRead:
		in := view[fuse.ReadIn](request)
		l.handler.ReadFile(ctx, in, w.in[writeInSize:][:in.Size], w.onRead)
	case opWrite:
		n, err := l.handler.WriteFile(ctx, view[fuse.WriteIn](request), request[writeInSize:])
		w.finish(w.writeReply(header.Unique, n, err), nil)
	case opSetLock, opAwaitLock:
		w.serveLock(request)
	default:
		w.finish(w.delegate(request), nil)
	}
}

// serveLock goes to sleep after a lock that was slow to get. Such a lock is contended, and
// polling would take a CPU from its next holder.
func (w *worker) serveLock(request []byte) {
	start := time.Now()
	reply := w.delegate(request)
	if time.Since(start) <= w.loop.spin {
		w.finish(reply, nil)
	} else if needsReply := w.call.finish(); needsReply {
		w.send(reply, nil)
	}
}

func (w *worker) finishRead(data []byte, err error) {
	w.finish(w.readReply(w.call.unique.Load(), data, err))
}

// finish ends the request, replies, and becomes the reader again if there is none.
//
// It normally becomes the reader before it replies, so that a client that comes straight back
// wakes no sleeper. But other clients should not wait while the kernel copies a long reply.
func (w *worker) finish(head, body []byte) {
	const longCopy = 64 << 10
	switch needsReply := w.call.finish(); {
	case !needsReply:
		w.isReader = w.loop.startReading()
	case len(body) >= longCopy && !w.soleClient:
		w.send(head, body)
		w.isReader = w.loop.startReading()
	default:
		w.isReader = w.loop.startReading()
		w.send(head, body)
	}
}

// delegate has go-fuse decode a request and call the handler. The reply is empty if none is due.
func (w *worker) delegate(request []byte) []byte {
	n, _ := w.loop.protocol.HandleRequest([][]byte{request}, [][]byte{w.out})
	return w.out[:n]
}

// putHeader starts a reply in w.out, for length bytes after the header.
func (w *worker) putHeader(unique uint64, length int, err error) {
	*view[fuse.OutHeader](w.out) = fuse.OutHeader{Length: uint32(outHeaderSize + length), Status: -int32(w.loop.Status(err)), Unique: unique}
}

func (w *worker) readReply(unique uint64, data []byte, err error) (head, body []byte) {
	if err != nil {
		data = nil
	}
	w.putHeader(unique, len(data), err)
	return w.out[:outHeaderSize], data
}

func (w *worker) writeReply(unique uint64, n int, err error) []byte {
	length := writeOutSize
	if err != nil {
		length = 0
	}
	w.putHeader(unique, length, err)
	*view[fuse.WriteOut](w.out[outHeaderSize:]) = fuse.WriteOut{Size: uint32(n)}
	return w.out[:outHeaderSize+length]
}

func (w *worker) send(head, body []byte) {
	if len(head) == 0 {
		return
	}
	// ENOENT means that the request was withdrawn, and ENODEV that the mount has gone.
	if _, code := spin.Write(w.loop.device, head, body, 0); code != 0 && code != syscall.ENOENT && code != syscall.ENODEV {
		w.loop.log.Error("the kernel refused a reply", "error", code)
		w.loop.refuse(view[fuse.OutHeader](head).Unique, syscall.EIO)
	}
}
