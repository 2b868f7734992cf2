package fs

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/fs/fuseloop"
	"shmemfs/job"
	"shmemfs/job/files"
	"shmemfs/job/state"
)

type kind uint8

const (
	rootDir kind = iota + 1 // the kernel calls the root node 1
	pesDir
	peDir
	allDir
	ptrsDir
	ptrDir
	myPEFile
	nPEsFile
	statusFile
	surveyFile
	ctlFile
	partFile // pe/K/NAME
	allFile
	selfLink
	ptrSelfLink
	leaderLink
	memoryLink // ptr/K/NAME
	fetchLink  // where that leads for another PE, whose memory must be asked for
)

// node is something that the kernel has looked up.
type node struct {
	kind    kind
	pe      int
	segment *state.Segment
	text    []byte    // of the status file
	found   time.Time // the mtime, which must not change while tar has the file open
	draft   *files.Draft
	shared  *sharedByOpens // nil unless the node is fresh
}

// sharedByOpens is what the opens of one node have in common. There is more than one only
// if the file was opened again through /proc/PID/fd, as /dev/stdin is.
type sharedByOpens struct {
	draftOpens atomic.Int32
	size       rememberedSize // of ctl
}

// fresh reports whether each lookup makes a new node. The kernel holds an inode's lock
// through a blocked write, and zeroes its size on O_TRUNC, so clients must not share one.
func (n node) fresh() bool {
	return n.segment != nil || n.kind == ctlFile || n.kind == statusFile
}

const firstFreshID = 1 << 62

// inode is the same at every lookup. It is also the id of a node that is not fresh.
func (n node) inode() uint64 {
	if n.kind == allDir { // its pe tells its substitutes apart
		return uint64(allDir)
	}
	place := uint64(n.pe)<<8 | uint64(n.kind)
	if n.segment == nil {
		return place
	}
	const mix = 0x9e3779b97f4a7c15
	return (n.segment.ID*mix+place)&(firstFreshID-1) | firstFreshID
}

// tree is the fuseloop.Handler of one mount.
type tree struct {
	fuse.RawFileSystem
	job      *job.Job
	loop     *fuseloop.Loop
	options  Options
	started  time.Time
	backings backings
	races    [251]lookupRace
	lines    lineRecord

	noPassthrough string // why, or "" if there is passthrough

	allDirs allDirs

	lastID  atomic.Uint64
	mu      sync.RWMutex
	nodes   map[uint64]node
	handles map[uint64]handle
}

func newTree(j *job.Job, options Options) *tree {
	return &tree{
		RawFileSystem: fuse.NewDefaultRawFileSystem(), job: j, options: options, started: time.Now(),
		nodes: map[uint64]node{}, handles: map[uint64]handle{},
		backings: backings{byNode: map[uint64]*backing{}, watched: map[peerProcess]bool{}, toRevoke: map[uint64]bool{}},
	}
}

func (t *tree) Start(loop *fuseloop.Loop, capabilities uint64) {
	t.loop = loop
	t.probePassthrough(capabilities)
}

func (t *tree) node(id uint64) node {
	if id < firstFreshID {
		return node{kind: kind(id), pe: int(id >> 8), found: t.started}
	}
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.nodes[id]
}

// use is node for a request which shows that the node's lookup has reached its caller.
func (t *tree) use(id uint64) node {
	n := t.node(id)
	if n.fresh() {
		t.race(n).used(id)
	}
	return n
}

// setNode changes a node that the kernel is using, and so cannot be forgetting.
func (t *tree) setNode(id uint64, n node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.nodes[id] = n
}

func (t *tree) context(header *fuse.InHeader) context.Context { return t.loop.Context(header) }

func (t *tree) status(err error) fuse.Status { return t.loop.Status(err) }

type entry struct {
	name string
	node
}

var rootEntries = []entry{
	{"all", node{kind: allDir}}, {"ctl", node{kind: ctlFile}}, {"my_pe", node{kind: myPEFile}}, {"n_pes", node{kind: nPEsFile}},
	{"pe", node{kind: pesDir}}, {"ptr", node{kind: ptrsDir}}, {"self", node{kind: selfLink}}, {"status", node{kind: statusFile}},
}

var ptrEntries = []entry{{"leader", node{kind: leaderLink}}, {"self", node{kind: ptrSelfLink}}}

// numbered returns the directory of a PE within dir, if dir has one.
func (t *tree) numbered(dir node, pe int) (node, bool) {
	if t.job.Peers.CheckPE(pe) != nil {
		return node{}, false
	}
	if dir.kind == pesDir {
		return node{kind: peDir, pe: pe}, true
	}
	return node{kind: ptrDir, pe: pe}, dir.kind == ptrsDir && t.job.Peers.IsNear(pe)
}

// named returns a segment's node within dir, if dir has one.
func (t *tree) named(dir node, s *state.Segment) (node, bool) {
	switch {
	case s == nil:
		return node{}, false
	case dir.kind == allDir:
		return node{kind: allFile, pe: t.job.Peers.PE(), segment: s}, true
	case dir.kind == peDir:
		return node{kind: partFile, pe: dir.pe, segment: s}, true
	}
	// A link to the memory would get round a read-only mount.
	return node{kind: memoryLink, pe: dir.pe, segment: s}, dir.kind == ptrDir && !t.options.ReadOnly && t.job.Peers.IsNear(dir.pe)
}

func (dir node) fixedEntries() []entry {
	switch dir.kind {
	case rootDir:
		return rootEntries
	case ptrsDir:
		return ptrEntries
	}
	return nil
}

func (t *tree) find(dir node, name string) (node, bool) {
	for _, e := range dir.fixedEntries() {
		if e.name == name {
			return e.node, true
		}
	}
	if dir.kind == rootDir && name == surveyName {
		return node{kind: surveyFile}, true
	}
	if dir.kind == pesDir || dir.kind == ptrsDir {
		if pe, err := strconv.Atoi(name); err == nil && strconv.Itoa(pe) == name {
			return t.numbered(dir, pe)
		}
	}
	return node{}, false
}

func (dir node) holdsSegments() bool {
	return dir.kind == allDir || dir.kind == peDir || dir.kind == ptrDir
}

// lookUpSegment waits for the job's leader unless this PE has a lease on the names.
func (t *tree) lookUpSegment(header *fuse.InHeader, dir node, name string, out *fuse.EntryOut) fuse.Status {
	name, fetches := strings.CutSuffix(name, fetchSuffix)
	segment, known := t.job.Catalogue.FindNow(name)
	if !known {
		if state.CheckName(name) != nil {
			return fuse.ENOENT
		}
		if !t.loop.MayBlock(header) {
			return fuse.EAGAIN
		}
		find := t.job.Catalogue.FindPart
		if dir.kind == allDir {
			find = t.job.Catalogue.Find
			defer t.occupy(dir)()
		}
		var err error
		if segment, err = find(t.context(header), name); err != nil {
			return t.status(err)
		}
	}
	n, ok := t.named(dir, segment)
	if fetches {
		n.kind, ok = fetchLink, ok && n.kind == memoryLink
	}
	if !ok {
		return fuse.ENOENT
	}
	t.enter(n, out)
	if !t.loop.IsOnWorker(header) {
		t.race(n).pace(t.loop, header, out)
	}
	return fuse.OK
}

// fetchSuffix makes a name that no segment can have. With this second link, only an
// open waits for another PE, and `ls -l` does not.
const fetchSuffix = " (memory)"

func (t *tree) list(dir node) []entry {
	entries := append([]entry{{".", dir}, {"..", node{kind: rootDir}}}, dir.fixedEntries()...)
	for pe := 0; (dir.kind == pesDir || dir.kind == ptrsDir) && pe < t.job.Peers.NPEs(); pe++ {
		if n, ok := t.numbered(dir, pe); ok {
			entries = append(entries, entry{strconv.Itoa(pe), n})
		}
	}
	for _, s := range t.job.Catalogue.Segments() {
		if n, ok := t.named(dir, s); ok {
			entries = append(entries, entry{t.job.Catalogue.Name(s), n})
		}
	}
	return entries
}

func (t *tree) Lookup(_ <-chan struct{}, header *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if header.NodeId == uint64(rootDir) && t.lookUpRevoked(name, out) {
		return fuse.OK
	}
	dir := t.node(header.NodeId)
	if dir.holdsSegments() {
		return t.lookUpSegment(header, dir, name, out)
	}
	n, ok := t.find(dir, name)
	if !ok {
		return fuse.ENOENT
	}
	t.enter(n, out)
	if n.fresh() {
		t.race(n).pace(t.loop, header, out)
	}
	return fuse.OK
}

const forever = 24 * time.Hour

// enter gives a node to the kernel.
func (t *tree) enter(n node, out *fuse.EntryOut) node {
	out.NodeId, n.found = n.inode(), t.started
	if n.kind == statusFile {
		n.text = t.statusText()
	}
	if n.fresh() {
		out.NodeId, n.found, n.shared = firstFreshID+t.lastID.Add(1), time.Now(), new(sharedByOpens)
		t.setNode(out.NodeId, n)
	} else {
		out.SetAttrTimeout(forever)
		if n.kind != ptrDir { // its PE may leave this host
			out.SetEntryTimeout(forever)
		}
	}
	if n.kind == allDir {
		t.allDirs.substitute(out)
	}
	t.describe(n, &out.Attr)
	return n
}

func (t *tree) Forget(id, _ uint64) {
	t.mu.Lock()
	n, known := t.nodes[id]
	delete(t.nodes, id)
	t.mu.Unlock()
	if known {
		t.race(n).forgotten(id)
	}
}

func (t *tree) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	n := t.use(in.NodeId)
	t.attributes(n, out)
	if n.kind == ctlFile {
		n.shared.size.onGetAttr(t.loop, in, out)
	}
	return fuse.OK
}

func (t *tree) attributes(n node, out *fuse.AttrOut) {
	t.describe(n, &out.Attr)
	if !n.fresh() {
		out.SetTimeout(forever)
	}
}

func (t *tree) mode(n node) uint32 {
	mode := t.options.Mode
	readable := mode & 0o444
	switch {
	case n.kind == allDir:
		return syscall.S_IFDIR | mode | readable>>2
	case n.kind <= ptrDir:
		return syscall.S_IFDIR | readable | readable>>2
	case n.kind < ctlFile:
		return syscall.S_IFREG | readable
	case n.kind < selfLink:
		return syscall.S_IFREG | mode
	}
	return syscall.S_IFLNK | 0o777
}

func (t *tree) describe(n node, attr *fuse.Attr) {
	*attr = fuse.Attr{Ino: n.inode(), Mode: t.mode(n), Nlink: 1, Owner: fuse.Owner{Uid: t.options.UID, Gid: t.options.GID}, Blksize: 4096}
	attr.SetTimes(&n.found, &n.found, &n.found)
	switch {
	case n.draft != nil:
		attr.Size, attr.Blksize = uint64(n.draft.Size()), fuseloop.LargestTransfer
	case n.kind == partFile || n.kind == allFile:
		attr.Size, attr.Blksize = uint64(n.segment.Size()), fuseloop.LargestTransfer
	case n.kind == surveyFile:
		attr.Size = 4096 // it is not known before the open, and sendfile would take 0 for an empty file
	default:
		attr.Size = uint64(len(t.text(n)))
	}
	attr.Blocks = (attr.Size + 511) / 512
}

// text is the contents of a small file, or the target of a link that never changes.
func (t *tree) text(n node) []byte {
	switch n.kind {
	case myPEFile:
		return fmt.Appendln(nil, t.job.Peers.PE())
	case nPEsFile:
		return fmt.Appendln(nil, t.job.Peers.NPEs())
	case selfLink:
		return fmt.Appendf(nil, "pe/%d", t.job.Peers.PE())
	case ptrSelfLink:
		return fmt.Append(nil, t.job.Peers.PE())
	}
	return n.text
}

func (t *tree) Readlink(_ <-chan struct{}, header *fuse.InHeader) ([]byte, fuse.Status) {
	switch n := t.use(header.NodeId); n.kind {
	case leaderLink:
		return fmt.Append(nil, t.job.Peers.Near()[0]), fuse.OK
	case memoryLink, fetchLink:
		if n.kind == memoryLink && n.pe != t.job.Peers.PE() {
			return []byte(t.job.Catalogue.Name(n.segment) + fetchSuffix), fuse.OK
		}
		memory, err := t.job.RMA.File(n.pe, n.segment).Memory(t.context(header))
		if err != nil {
			return nil, t.status(err)
		} else if memory == nil {
			return nil, fuse.ENODEV
		}
		defer memory.Release()
		path, err := memory.Path()
		return []byte(path), t.status(err)
	default:
		return t.text(n), fuse.OK
	}
}

// listing is an open directory. It keeps its entries, so that changes do not shift them between reads.
type listing struct {
	inert
	entries []entry
}

func (t *tree) OpenDir(_ <-chan struct{}, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.Fh = t.add(&listing{})
	return fuse.OK
}

func (t *tree) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	l := t.handle(in.Fh).(*listing)
	if in.Offset == 0 || l.entries == nil {
		dir := t.node(in.NodeId)
		if dir.holdsSegments() {
			release := t.occupy(dir)
			err := t.job.Catalogue.Refresh(t.context(&in.InHeader), dir.kind != allDir)
			release()
			if err != nil {
				return t.status(err)
			}
		}
		l.entries = t.list(dir)
	}
	for _, e := range l.entries[min(in.Offset, uint64(len(l.entries))):] {
		if !out.AddDirEntry(fuse.DirEntry{Name: e.name, Ino: e.inode(), Mode: t.mode(e.node)}) {
			break
		}
	}
	return fuse.OK
}

func (t *tree) ReleaseDir(in *fuse.ReleaseIn) { t.remove(in.Fh) }

func (t *tree) FsyncDir(<-chan struct{}, *fuse.FsyncIn) fuse.Status { return fuse.OK }

func (t *tree) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	const block = 4096
	total, free := t.job.Catalogue.Space()
	*out = fuse.StatfsOut{
		Bsize: block, Frsize: block, Blocks: uint64(total / block), Bfree: uint64(free / block), Bavail: uint64(free / block),
		NameLen: state.LongestName, Files: state.MostSegments, Ffree: uint64(state.MostSegments - len(t.job.Catalogue.Segments())),
	}
	return fuse.OK
}
