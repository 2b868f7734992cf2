package fs

import (
	"encoding/binary"
	"encoding/json"
	"log/slog"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"go.uber.org/goleak"

	"shmemfs/fs/fuseloop/fusetest"
	"shmemfs/job/jobtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const heapSize = 1 << 16

// client makes the requests that the kernel would, to PE 0 of a job of two.
type client struct {
	*fusetest.Kernel
	t    *testing.T
	tree *tree
	pes  []*jobtest.PE
}

func testTree(pe *jobtest.PE) *tree {
	return newTree(pe.Job, Options{Dir: "/job", Mode: 0o600, Log: slog.New(slog.DiscardHandler), Details: func() map[string]string { return nil }})
}

func newClient(t *testing.T) *client {
	c := &client{t: t, pes: jobtest.Start(t, 2, heapSize)}
	c.tree = testTree(c.pes[0])
	c.Kernel = fusetest.Start(t, c.tree)
	return c
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

func about(node uint64) fuse.InHeader { return fusetest.From(os.Getpid(), node) }

func cString(name string) []byte { return append([]byte(name), 0) }

// lookup walks a path, all of whose directories must exist.
func (c *client) lookup(path string) *fusetest.Request {
	c.t.Helper()
	dir := uint64(fuse.FUSE_ROOT_ID)
	if slash := strings.LastIndexByte(path, '/'); slash >= 0 {
		dir, path = c.entry(path[:slash]).NodeId, path[slash+1:]
	}
	return fusetest.Send(c.Kernel, fusetest.Lookup, about(dir), cString(path))
}

func (c *client) entry(path string) fuse.EntryOut {
	c.t.Helper()
	return fusetest.Result[fuse.EntryOut](c.lookup(path))
}

func (c *client) forget(node uint64) {
	fusetest.Send(c.Kernel, fusetest.Forget, fuse.ForgetIn{InHeader: about(node), Nlookup: 1}, nil)
}

func (c *client) sendOpen(node uint64, flags int) *fusetest.Request {
	return fusetest.Send(c.Kernel, fusetest.Open, fuse.OpenIn{InHeader: about(node), Flags: uint32(flags)}, nil)
}

// file is an open file.
type file struct {
	*client
	node, fh uint64
}

func (c *client) openNode(node uint64, flags int) file {
	c.t.Helper()
	return file{c, node, fusetest.Result[fuse.OpenOut](c.sendOpen(node, flags)).Fh}
}

func (c *client) open(path string, flags int) file {
	c.t.Helper()
	return c.openNode(c.entry(path).NodeId, flags)
}

func (f file) readIn(offset, size int) fuse.ReadIn {
	return fuse.ReadIn{InHeader: about(f.node), Fh: f.fh, Offset: uint64(offset), Size: uint32(size), ReadFlags: fuse.READ_LOCKOWNER}
}

func (f file) read(offset, size int) string {
	f.t.Helper()
	return string(fusetest.Send(f.Kernel, fusetest.Read, f.readIn(offset, size), nil).Bytes())
}

// fillCache is the read that splice and sendfile make.
func (f file) fillCache() *fusetest.Request {
	in := f.readIn(0, 4096)
	in.ReadFlags = 0
	return fusetest.Send(f.Kernel, fusetest.Read, in, nil)
}

func (f file) sendWrite(offset int, data string) *fusetest.Request {
	return fusetest.Send(f.Kernel, fusetest.Write, fuse.WriteIn{InHeader: about(f.node), Fh: f.fh, Offset: uint64(offset), Size: uint32(len(data))}, []byte(data))
}

func (f file) write(offset int, data string) int {
	f.t.Helper()
	return int(fusetest.Result[fuse.WriteOut](f.sendWrite(offset, data)).Size)
}

func (f file) close() {
	f.t.Helper()
	fusetest.Send(f.Kernel, fusetest.Flush, fuse.FlushIn{InHeader: about(f.node), Fh: f.fh}, nil).Bytes()
	fusetest.Send(f.Kernel, fusetest.Release, fuse.ReleaseIn{InHeader: about(f.node), Fh: f.fh}, nil).Bytes()
}

func (c *client) list(path string) string {
	c.t.Helper()
	node := uint64(fuse.FUSE_ROOT_ID)
	if path != "" {
		node = c.entry(path).NodeId
	}
	dir := file{c, node, fusetest.Result[fuse.OpenOut](fusetest.Send(c.Kernel, fusetest.OpenDir, fuse.OpenIn{InHeader: about(node)}, nil)).Fh}
	var names []string
	for records := fusetest.Send(c.Kernel, fusetest.ReadDir, dir.readIn(0, 4096), nil).Bytes(); len(records) > 0; {
		const lengthAt, nameAt = 16, 24 // in struct fuse_dirent, which is padded to 8 bytes
		end := nameAt + int(binary.NativeEndian.Uint32(records[lengthAt:]))
		names, records = append(names, string(records[nameAt:end])), records[(end+7)&^7:]
	}
	return strings.Join(names[2:], " ")
}

func (c *client) daemon() Daemon {
	c.t.Helper()
	f := c.open("status", os.O_RDONLY)
	var status Status
	jobtest.Must(c.t, json.Unmarshal([]byte(f.read(0, 1<<16)), &status))
	f.close()
	c.forget(f.node)
	return status.Daemon
}

func TestTheTreeHasItsNamesAndNoOthers(t *testing.T) {
	c := newClient(t)
	for path, want := range map[string]string{"": "all ctl my_pe n_pes pe ptr self status", "pe": "0 1", "pe/1": "heap", "all": "heap", "ptr/0": "heap"} {
		expect(t, "the names in "+path, c.list(path), want)
	}
	for _, path := range []string{"heap", "pe/2", "pe/-1", "pe/01", "pe/0/x", "all/x", "pe/0/heap" + fetchSuffix, revokePrefix + "1"} {
		expect(t, path, c.lookup(path).Errno(), syscall.ENOENT)
	}
	expect(t, "my_pe", c.open("my_pe", os.O_RDONLY).read(0, 100), "0\n")
	expect(t, "n_pes", c.open("n_pes", os.O_RDONLY).read(0, 100), "2\n")
	expect(t, "opening my_pe to write", c.sendOpen(c.entry("my_pe").NodeId, os.O_WRONLY).Errno(), syscall.EACCES)
	expect(t, "self", string(fusetest.Send(c.Kernel, fusetest.Readlink, about(c.entry("self").NodeId), nil).Bytes()), "pe/0")
}

func TestEachLookupOfASegmentIsANewNodeForTheSameInodeNumber(t *testing.T) {
	c := newClient(t)
	before := c.daemon()
	first, second, other := c.entry("pe/1/heap"), c.entry("pe/1/heap"), c.entry("pe/0/heap")
	if first.NodeId == second.NodeId || first.Ino != second.Ino || first.Ino == other.Ino {
		t.Errorf("got nodes %d and %d with inode numbers %d and %d, and another PE's is %d", first.NodeId, second.NodeId, first.Ino, second.Ino, other.Ino)
	}
	expect(t, "how long the kernel may keep it", first.EntryTimeout()+first.AttrTimeout(), 0)
	expect(t, "its size", first.Size, heapSize)
	c.openNode(first.NodeId, os.O_RDWR).close()
	for _, entry := range []fuse.EntryOut{first, second, other} {
		c.forget(entry.NodeId)
	}
	after := c.daemon()
	expect(t, "nodes and open files", [2]int{after.Nodes, after.OpenFiles}, [2]int{before.Nodes, before.OpenFiles})
}

func TestOnlyTheFilesThatNeverChangeMayBeCached(t *testing.T) {
	c := newClient(t)
	control := c.open("ctl", os.O_RDWR)
	control.write(0, "fetch pe/1/heap 0\n")
	expect(t, "ctl", control.fillCache().Errno(), syscall.EINVAL)
	expect(t, "the reply, which must still be there", control.read(0, 100), "0\n")
	for _, path := range []string{"status", surveyName, "pe/1/heap"} {
		expect(t, path, c.open(path, os.O_RDONLY).fillCache().Errno(), syscall.EINVAL)
	}
	expect(t, "my_pe", string(c.open("my_pe", os.O_RDONLY).fillCache().Bytes()), "0\n")
}

func TestTheKernelsSizeOfCtlStaysAheadButStatSaysZero(t *testing.T) {
	c := newClient(t)
	raisedTo := func() uint64 { // a notice comes before the reply that it is for
		select {
		case notice := <-c.Notices:
			return binary.NativeEndian.Uint64(notice[8:]) + 1
		default:
			return 0
		}
	}
	c.open("ctl", os.O_WRONLY).write(0, "\n")
	expect(t, "the size raised for a descriptor with no replies", raisedTo(), 0)

	control := c.open("ctl", os.O_RDWR)
	control.write(0, "\n")
	first := raisedTo()
	control.write(1, "\n")
	expect(t, "the size raised by a second write", raisedTo(), 0)
	stat := fusetest.Result[fuse.AttrOut](fusetest.Send(c.Kernel, fusetest.GetAttr, fuse.GetAttrIn{InHeader: about(control.node)}, nil))
	expect(t, "the size for stat", stat.Size, 0)
	second := raisedTo()
	control.write(int(second), "\n") // as O_APPEND would
	if third := raisedTo(); first <= 2 || second <= first || third <= second+1 {
		t.Errorf("the size was raised to %d, %d and %d", first, second, third)
	}
}
