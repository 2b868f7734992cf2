package spin

import (
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These calls bypass Go's scheduler, which may wake another thread to run goroutines
// while one is in a system call. Their descriptors must be non-blocking.

// Read reads from fd, polling for up to budget. It returns EAGAIN if nothing came.
func Read(fd int, p []byte, budget time.Duration) (n int, code syscall.Errno) {
	Until(budget, func() bool {
		var r uintptr
		r, _, code = unix.RawSyscall(unix.SYS_READ, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)))
		n = max(int(r), 0)
		return code != unix.EAGAIN
	})
	return n, code
}

// Write writes head and then body to fd in one call, polling for up to budget.
// It returns EAGAIN if there was no room.
func Write(fd int, head, body []byte, budget time.Duration) (n int, code syscall.Errno) {
	vector := [2]unix.Iovec{{Base: unsafe.SliceData(head)}, {Base: unsafe.SliceData(body)}}
	vector[0].SetLen(len(head))
	vector[1].SetLen(len(body))
	Until(budget, func() bool {
		var r uintptr
		r, _, code = unix.RawSyscall(unix.SYS_WRITEV, uintptr(fd), uintptr(unsafe.Pointer(&vector)), uintptr(len(vector)))
		n = max(int(r), 0)
		return code != unix.EAGAIN
	})
	return n, code
}
