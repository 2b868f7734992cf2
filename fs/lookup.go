package fs

import (
	"strconv"
	"strings"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/job/state"
)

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
