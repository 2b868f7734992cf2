//go:build amd64 || arm64 || ppc64le || riscv64 || loong64

package heap

import (
	"encoding/binary"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// order is both the documented byte order of words and the CPU's own.
var order = binary.LittleEndian

// word views the start of mem, which must be aligned for a T, as one.
func word[T any](mem []byte) *T { return &elements[T](mem)[0] }

// elements views mem, which must be aligned for a T, as whole Ts.
func elements[T any](mem []byte) []T {
	var element T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(mem))), uintptr(len(mem))/unsafe.Sizeof(element))
}

// mapAligned maps a file at a multiple of unit, as huge pages need. The kernel
// would do so only where its settings ask for them. A shorter file goes anywhere.
func mapAligned(fd int, size, unit int64) ([]byte, error) {
	if size < unit {
		return mapShared(fd, nil, size, 0)
	}
	start, err := unix.MmapPtr(-1, 0, nil, uintptr(size+unit), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, err
	}
	room := unsafe.Slice((*byte)(start), size+unit)
	skip := roundUp(int64(address(room)), unit) - int64(address(room))
	mem, err := mapShared(fd, unsafe.Add(start, skip), size, unix.MAP_FIXED)
	if err != nil {
		unmap(room)
		return nil, err
	}
	unmap(room[:skip])
	unmap(room[skip+size:])
	return mem, nil
}

func mapShared(fd int, at unsafe.Pointer, size int64, flags int) ([]byte, error) {
	start, err := unix.MmapPtr(fd, 0, at, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|flags)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(start), size), nil
}

func unmap(mem []byte) {
	if len(mem) > 0 {
		_ = unix.MunmapPtr(unsafe.Pointer(&mem[0]), uintptr(len(mem)))
	}
}

// mincore sets bit 0 of a byte of pages for each page of mem that is in memory. mem must start
// on a page. If the call fails, pages is left alone.
func mincore(mem, pages []byte) {
	_ = pages[(int64(len(mem))-1)/pageSize]
	_, _, _ = unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mem[0])), uintptr(len(mem)), uintptr(unsafe.Pointer(&pages[0])))
}

// These futex operations are the shared ones, which reach other processes.
const (
	futexWait = 0
	futexWake = 1
)

func sleepWhile(addr *uint32, value uint32, limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(addr)), futexWait, uintptr(value), uintptr(unsafe.Pointer(&timeout)), 0, 0)
}

func wake(addr *uint32) {
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(addr)), futexWake, 1)
}

func address(mem []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(mem))) }

// Prefer places the segment's pages on a NUMA node while that has room, whoever touches them first.
func (s *Segment) Prefer(node int) error {
	if s.Size() == 0 {
		return nil
	}
	const preferred = 1
	mask := make([]uint64, node/64+1)
	mask[node/64] = 1 << (node % 64)
	_, _, code := unix.Syscall6(unix.SYS_MBIND, address(s.mapping), uintptr(len(s.mapping)), preferred, uintptr(unsafe.Pointer(&mask[0])), uintptr(64*len(mask)+1), 0)
	if code != 0 {
		return code
	}
	return nil
}
