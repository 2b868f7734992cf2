package fuseloop

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// This file has the messages that any goroutine may send to the kernel, at any time.

// send writes a header followed by body. It does nothing once the device is closed.
func (l *Loop) send(unique uint64, status int32, body []byte) {
	header := fuse.OutHeader{Length: uint32(outHeaderSize + len(body)), Status: status, Unique: unique}
	l.closing.RLock()
	defer l.closing.RUnlock()
	if !l.closed {
		_, _ = unix.Writev(l.device, [][]byte{bytesOf(&header), body}) // it fails only if the request or the node has gone
	}
}

// refuse answers a request with an error.
func (l *Loop) refuse(unique uint64, code syscall.Errno) { l.send(unique, -int32(code), nil) }

// Deferred is a LOOKUP or a GETATTR that is still waiting for its reply.
type Deferred struct {
	loop   *Loop
	unique uint64
}

// Defer makes the loop drop the result of the Lookup or GetAttr handler that calls it. The
// handler must see to it that a reply is sent soon, since the caller cannot be killed until then.
func (l *Loop) Defer(header *fuse.InHeader) Deferred {
	l.deferred = header.Unique
	return Deferred{l, header.Unique}
}

// MayBlock tells a Lookup handler whether it may wait. If not, the loop drops the handler's
// result and calls it again from a worker that may. There the handler must not call Defer.
func (l *Loop) MayBlock(header *fuse.InHeader) bool {
	if l.IsOnWorker(header) {
		return true
	}
	l.mustWait = header.Unique
	return false
}

// IsOnWorker reports whether a request is being handled by a worker that is not the reader.
func (l *Loop) IsOnWorker(header *fuse.InHeader) bool { return l.onReader.Load() != header.Unique }

// ForgetEntry makes the kernel look a name up again. It waits for the directory's lock, so no
// handler of a request in that directory may wait for it.
func (l *Loop) ForgetEntry(dir uint64, name string) {
	const notifyInvalidateEntry = 3
	l.send(0, notifyInvalidateEntry, append(bytesOf(&fuse.NotifyInvalEntryOut{Parent: dir, NameLen: uint32(len(name))}), name+"\x00"...))
}

// SendEntry answers a LOOKUP.
func (d Deferred) SendEntry(entry *fuse.EntryOut) { d.loop.send(d.unique, 0, bytesOf(entry)) }

// SendAttr answers a GETATTR.
func (d Deferred) SendAttr(attr *fuse.AttrOut) { d.loop.send(d.unique, 0, bytesOf(attr)) }

// RaiseSize raises the size that the kernel remembers for a node, by storing a last byte in its
// page cache. That may wait for a READ of the same page, so handlers that must not block cannot call it.
// size must be even: a byte at the very start of a page would make the kernel take the page as valid.
func (l *Loop) RaiseSize(node uint64, size int64) {
	const notifyStore = 4
	l.send(0, notifyStore, append(bytesOf(&fuse.NotifyStoreOut{Nodeid: node, Offset: uint64(size - 1), Size: 1}), 0))
}
