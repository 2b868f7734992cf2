package fs

import (
	"os"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"shmemfs/fs/fuseloop"
	"shmemfs/fs/fuseloop/fusetest"
	"shmemfs/job/jobtest"
)

// truncate is ftruncate, or truncate if f has no handle.
func (f file) truncate(size int) syscall.Errno {
	in := fuse.SetAttrIn{SetAttrInCommon: fuse.SetAttrInCommon{InHeader: about(f.node), Valid: fuse.FATTR_SIZE, Fh: f.fh, Size: uint64(size)}}
	if f.fh != 0 {
		in.Valid |= fuse.FATTR_FH
	}
	return fusetest.Send(f.Kernel, fusetest.SetAttr, in, nil).Errno()
}

func (c *client) sendCreate(dir, name string) *fusetest.Request {
	in := fuse.CreateIn{InHeader: about(c.entry(dir).NodeId), Flags: uint32(os.O_WRONLY | os.O_CREATE | os.O_TRUNC), Mode: 0o600}
	return fusetest.Send(c.Kernel, fusetest.Create, in, cString(name))
}

func TestAPartBehavesLikeADisk(t *testing.T) {
	c := newClient(t)
	f, owner := c.open("pe/1/heap", os.O_RDWR), c.open("pe/1/heap", os.O_RDONLY)
	expect(t, "a write across the end", f.write(heapSize-3, "abcdef"), 3)
	expect(t, "a read across the end", owner.read(heapSize-4, 100), "\x00abc")
	expect(t, "PE 0's part", c.open("pe/0/heap", os.O_RDONLY).read(heapSize-3, 3), "\x00\x00\x00")
	expect(t, "a read at the end", f.read(heapSize, 1), "")
	expect(t, "a write at the end", f.sendWrite(heapSize, "x").Errno(), syscall.ENOSPC)
	expect(t, "growing it", f.truncate(heapSize+1), syscall.EFBIG)
	expect(t, "appending", c.sendOpen(f.node, os.O_WRONLY|os.O_APPEND).Errno(), syscall.EPERM)

	punch := fuse.FallocateIn{InHeader: about(f.node), Fh: f.fh, Offset: heapSize - 2, Length: 1, Mode: unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE}
	expect(t, "punching a hole", fusetest.Send(c.Kernel, fusetest.Fallocate, punch, nil).Errno(), 0)
	expect(t, "the bytes around it", owner.read(heapSize-3, 3), "a\x00c")
}

func TestOnlyOTruncCanEmptyASegment(t *testing.T) {
	c := newClient(t)
	c.open("ctl", os.O_WRONLY).write(0, "alloc named 4096\nalloc empty 0\n")
	for _, path := range []string{"pe/0/heap", "pe/1/heap", "all/heap", "pe/1/named", "all/named"} {
		f := c.open(path, os.O_RDWR)
		f.write(0, "old bytes")
		expect(t, "ftruncate of "+path, f.truncate(0), syscall.EINVAL)
		expect(t, "truncate of "+path, file{c, f.node, 0}.truncate(0), syscall.EINVAL)
		expect(t, path, f.read(0, 9), "old bytes")
	}
	expect(t, "a segment that is empty already", c.open("pe/1/empty", os.O_RDWR).truncate(0), 0)

	f := c.open("pe/1/heap", os.O_RDWR|os.O_TRUNC)
	f.write(0, "new")
	expect(t, "ftruncate after O_TRUNC", f.truncate(0), 0)
	f.write(4, "B")
	expect(t, "the gap, the write and the rest", f.read(0, 9), "\x00\x00\x00\x00Bytes")
}

func TestANewFileInAllGrowsUntilItsLastOpenIsClosed(t *testing.T) {
	c := newClient(t)
	created := fusetest.Result[fuse.CreateOut](c.sendCreate("all", "new"))
	first := file{c, created.NodeId, created.Fh}
	first.write(0, "one ")
	c.openNode(first.node, os.O_RDONLY).close() // as through /dev/stdout
	first.write(4, "two")
	first.close()
	part := c.open("pe/1/new", os.O_RDONLY)
	expect(t, "PE 1's part", part.read(0, 100), "one two")

	expect(t, "removing it", fusetest.Send(c.Kernel, fusetest.Unlink, about(c.entry("all").NodeId), cString("new")).Errno(), 0)
	expect(t, "its name", c.lookup("pe/1/new").Errno(), syscall.ENOENT)
	expect(t, "an old descriptor", fusetest.Send(c.Kernel, fusetest.Read, part.readIn(0, 1), nil).Errno(), syscall.ESTALE)
}

func TestOnlyPlainTransfersToOneRemoteFileAreBatched(t *testing.T) {
	c := newClient(t)
	transfer := func(path string, flags int, offset int64) fuseloop.Transfer {
		return fuseloop.Transfer{Handle: c.open(path, flags).fh, Offset: offset, Size: 8, Write: true}
	}
	c.open("ctl", os.O_WRONLY).write(0, "alloc named 4096\n")
	first := transfer("pe/1/heap", os.O_RDWR, 0)
	expect(t, "another open of the same file", c.tree.CanBatch(first, transfer("pe/1/heap", os.O_RDWR, 8)), true)
	expect(t, "another file", c.tree.CanBatch(first, transfer("pe/1/named", os.O_RDWR, 8)), false)
	for name, other := range map[string]fuseloop.Transfer{
		"across the end": transfer("pe/1/heap", os.O_RDWR, heapSize-4),
		"after O_TRUNC":  transfer("pe/1/heap", os.O_RDWR|os.O_TRUNC, 0),
		"pipelined":      transfer("pe/1/heap", os.O_RDWR|unix.O_NONBLOCK, 0),
		"this PE":        transfer("pe/0/heap", os.O_RDWR, 0),
		"a broadcast":    transfer("all/heap", os.O_RDWR, 0),
		"ctl":            transfer("ctl", os.O_RDWR, 0),
	} {
		expect(t, name, c.tree.CanBatch(other, other), false)
	}
}

func TestTheDataPathAllocatesNothing(t *testing.T) {
	pe := jobtest.Start(t, 2, heapSize)[0]
	tree := testTree(pe)
	socket, _ := fusetest.Connect(t, tree)
	for target := range 2 {
		var entry fuse.EntryOut
		var opened fuse.OpenOut
		n := tree.enter(node{kind: partFile, pe: target, segment: pe.Heap(target).Segment}, &entry)
		jobtest.Must(t, tree.openSegment(t.Context(), entry.NodeId, n, unix.O_RDWR, &opened))
		for _, size := range []int{8, 4096} {
			write := fuse.WriteIn{InHeader: about(entry.NodeId), Fh: opened.Fh, Size: uint32(size)}
			read := file{node: entry.NodeId, fh: opened.Fh}.readIn(0, size)
			expect(t, "allocations for a write", fusetest.CountAllocations(t, socket, fusetest.Encode(t, fusetest.Write, 2, write, make([]byte, size))), 0)
			expect(t, "allocations for a read", fusetest.CountAllocations(t, socket, fusetest.Encode(t, fusetest.Read, 2, read, nil)), 0)
		}
	}
}
