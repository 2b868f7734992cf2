package fuseloop

import (
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// The requests that the loop tells apart. go-fuse does not export their numbers.
const (
	opLookup      = 1
	opForget      = 2
	opGetAttr     = 3
	opOpen        = 14
	opRead        = 15
	opWrite       = 16
	opRelease     = 18
	opSetLock     = 32
	opAwaitLock   = 33
	opCreate      = 35
	opInterrupt   = 36
	opBatchForget = 42
)

const (
	outHeaderSize = int(unsafe.Sizeof(fuse.OutHeader{}))
	writeInSize   = int(unsafe.Sizeof(fuse.WriteIn{}))
	writeOutSize  = int(unsafe.Sizeof(fuse.WriteOut{}))
)

// view shows the start of an aligned buffer as one of the kernel's structures.
func view[T any](buffer []byte) *T {
	var structure T
	return (*T)(unsafe.Pointer(&buffer[:unsafe.Sizeof(structure)][0]))
}

// bytesOf is the reverse of view.
func bytesOf[T any](structure *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(structure)), unsafe.Sizeof(*structure))
}

// OpenBacking registers fd for passthrough, and returns the id that the reply to an OPEN names.
func (l *Loop) OpenBacking(fd uintptr) (int32, error) {
	const request = 0x4010e501
	id, _, code := unix.Syscall(unix.SYS_IOCTL, uintptr(l.device), request, uintptr(unsafe.Pointer(&fuse.BackingMap{Fd: int32(fd)})))
	if code != 0 {
		return 0, code
	}
	return int32(id), nil
}

// CloseBacking forgets an id. Files that are open with it keep working.
func (l *Loop) CloseBacking(id int32) {
	const request = 0x4004e502
	_, _, _ = unix.Syscall(unix.SYS_IOCTL, uintptr(l.device), request, uintptr(unsafe.Pointer(&id)))
}

func currentCPU() int {
	var cpu uint32
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&cpu)), 0, 0)
	return int(cpu)
}
