package fs

import (
	"context"
	"sync"
	"sync/atomic"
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
