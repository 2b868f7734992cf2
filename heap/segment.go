// Package heap holds one PE's memory: segments, the operations that a CPU of
// their host runs on them, and the inbox through which PEs signal each other.
//
// A Segment is a mapped file, normally a sealed memfd. Closing it never unmaps
// memory that is in use. Get, Put and Apply look after that themselves; every
// other access needs the caller to Retain the segment first.
//
// Reading never creates a page that nobody wrote, and a backing file that was cut
// short gives ErrCut rather than a fault. Only Bytes bypasses these two rules.
package heap

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"shmemfs/internal/errno"
	"shmemfs/internal/refs"
)

// ErrStale is the error for a segment that has been closed.
var ErrStale = errno.New(unix.ESTALE, "the segment was removed or replaced")

// Segment is a fixed length of shared memory.
type Segment struct {
	file    *os.File // nil for System V memory
	fd      int
	sysV    int
	mapping []byte // mem, to the end of its last page
	mem     []byte
	inbox   *Segment // whose bell rings after a store; may be nil
	users   refs.Count

	// foreign memory is anything but a memfd of small pages: a backing file, reserved huge pages
	// or System V memory. It is taken to have no holes, and is reached only through the
	// mapping. That may fault, since a file can be cut short.
	foreign bool
	onDisk  bool

	owner       *os.File // a pidfd, in another PE's inbox; may be nil
	unwatch     func() bool
	linked      int // a descriptor, guarded by links.mu
	resident    pageSet
	punchesSeen atomic.Uint64 // the inbox's count when resident was last right
	posting     sync.Mutex    // an inbox's rings have one writer at a time
}

// New makes a zeroed segment. It can Grow until it is sealed. Stores wake whoever
// sleeps on inbox, which may be nil.
func New(name string, size int64, inbox *Inbox) (*Segment, error) {
	file, err := newMemfd(name, size, 0)
	if err != nil {
		return nil, err
	}
	return Map(file, size, inbox)
}

func newMemfd(name string, size int64, flags int) (*os.File, error) {
	const longestName = 200 // the kernel takes 249 bytes, and shows them only in /proc
	// A link in /proc shows this as "/memfd:shmemfs/NAME (deleted)". Some programs, such as SQLite,
	// resolve links themselves and create what they find. The slash makes that fail.
	fd, err := unix.MemfdCreate("shmemfs/"+name[:min(len(name), longestName)], flags|unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("create memory for %s: %w", name, errno.ExplainDescriptors(err))
	}
	file := os.NewFile(uintptr(fd), name)
	err = file.Chmod(0o600)
	if err == nil {
		err = file.Truncate(size)
	}
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	}
	if err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("create %d bytes of memory for %s: %w", size, name, err)
	}
	return file, nil
}

// Map makes a segment of the first size bytes of file, which it takes over.
func Map(file *os.File, size int64, inbox *Inbox) (*Segment, error) {
	s := &Segment{file: file, fd: int(file.Fd())}
	var system unix.Statfs_t
	err := unix.Fstatfs(s.fd, &system)
	page := pageSize
	if system.Type == unix.HUGETLBFS_MAGIC {
		page = system.Bsize
	}
	s.onDisk = system.Type != unix.TMPFS_MAGIC && system.Type != unix.HUGETLBFS_MAGIC
	s.foreign = system.Type != unix.TMPFS_MAGIC || s.seals()&unix.F_SEAL_SHRINK == 0
	if err == nil && size > 0 {
		s.mapping, err = mapAligned(s.fd, roundUp(size, page), max(page, transparentPage()))
	}
	if err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("map %d bytes of %s: %w", size, file.Name(), err)
	}
	return s.start(size, inbox), nil
}

func (s *Segment) start(size int64, inbox *Inbox) *Segment {
	s.mem, s.resident = s.mapping[:size:size], newPageSet(size)
	if inbox != nil && inbox.Retain() {
		s.inbox = inbox.Segment
	}
	return s
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

func (s *Segment) seals() int {
	seals, _ := unix.FcntlInt(uintptr(s.fd), unix.F_GET_SEALS, 0)
	return max(seals, 0)
}

// Grow returns a longer segment over the same memory. s stays usable.
func (s *Segment) Grow(size int64, inbox *Inbox) (*Segment, error) {
	if info, err := s.file.Stat(); err != nil {
		return nil, err
	} else if info.Size() < size {
		if err := s.file.Truncate(size); err != nil {
			return nil, err
		}
	}
	fd, err := unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("grow %s: %w", s.file.Name(), errno.ExplainDescriptors(err))
	}
	return Map(os.NewFile(uintptr(fd), s.file.Name()), size, inbox)
}

// Seal fixes the size of the memory for everyone who can open it.
func (s *Segment) Seal() error {
	if s.Fixed() {
		return nil
	}
	_, err := unix.FcntlInt(uintptr(s.fd), unix.F_ADD_SEALS, unix.F_SEAL_GROW)
	return err
}

// Fixed reports whether reading and writing the file is exactly using the segment, and will stay so.
func (s *Segment) Fixed() bool {
	if s.foreign || s.seals()&unix.F_SEAL_GROW == 0 {
		return false
	}
	info, err := s.file.Stat()
	return err == nil && info.Size() == s.Size()
}

// Size is the segment's length in bytes.
func (s *Segment) Size() int64 { return int64(len(s.mem)) }

// Bytes is the memory itself, which lies outside Go's heap. It is for registering with a device,
// and for private buffers. Reading it creates pages, and any access may fault if there is a backing
// file. So reach a user's segment through the other methods, which look after both.
func (s *Segment) Bytes() []byte { return s.mem }

// File is the file behind the memory, or nil for System V memory. The segment keeps ownership.
func (s *Segment) File() *os.File { return s.file }

// SysV is the id of the memory, if it has no File.
func (s *Segment) SysV() int { return s.sysV }

// OnDisk reports whether the memory is a disk file's cache.
func (s *Segment) OnDisk() bool { return s.onDisk }

// Retain keeps the memory mapped until Release. It fails once the segment is closed.
func (s *Segment) Retain() bool { return s.users.Acquire() }

// Release undoes one Retain.
func (s *Segment) Release() {
	if s.users.Release() {
		s.free()
	}
}

// Close frees the segment as soon as nobody retains it. It does not block.
func (s *Segment) Close() {
	if s.users.Close() {
		s.free()
	}
}

// CloseWith closes the segment when ctx ends. Call it once, before sharing s.
func (s *Segment) CloseWith(ctx context.Context) {
	if s.Retain() {
		s.unwatch = context.AfterFunc(ctx, s.Close)
		s.Release()
	}
}

func (s *Segment) free() {
	if s.linked != 0 {
		_ = unix.Close(s.linked)
	}
	if s.owner != nil {
		_ = s.owner.Close()
	}
	if s.unwatch != nil {
		s.unwatch()
	}
	if s.file == nil {
		_ = unix.SysvShmDetach(s.mapping)
	} else {
		unmap(s.mapping)
		_ = s.file.Close()
	}
	if s.inbox != nil && s.inbox != s {
		s.inbox.Release()
	}
}
