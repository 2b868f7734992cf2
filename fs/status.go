package fs

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/fs/fuseloop"
	"shmemfs/internal/proc"
	"shmemfs/job"
	"shmemfs/job/rma"
)

// Status is the contents of the status file.
type Status struct {
	job.Status
	Passthrough       bool              `json:"passthrough"`
	PassthroughReason string            `json:"passthrough_reason,omitempty"`
	Details           map[string]string `json:"details"`
	Daemon            Daemon            `json:"daemon"`
	Commands          *Commands         `json:"commands,omitempty"` // only under `run`
}

// Daemon is the process that serves a mount.
type Daemon struct {
	Pid        int `json:"pid"`
	Goroutines int `json:"goroutines"`
	Nodes      int `json:"nodes"`
	OpenFiles  int `json:"open_files"`

	// Small reads or writes that shared a round trip form a batch.
	Batches         int64 `json:"batches"`
	BatchedRequests int64 `json:"batched_requests"`
}

func (t *tree) statusText() []byte {
	status := Status{Status: t.job.Status(), Passthrough: t.noPassthrough == "", PassthroughReason: t.noPassthrough, Details: t.options.Details()}
	t.mu.RLock()
	status.Daemon = Daemon{Pid: os.Getpid(), Goroutines: runtime.NumGoroutine(), Nodes: len(t.nodes), OpenFiles: len(t.handles)}
	t.mu.RUnlock()
	status.Daemon.Batches, status.Daemon.BatchedRequests = t.loop.Batches()
	if supervisor := t.lines.supervisor.Load(); supervisor != nil {
		status.Commands = new((*supervisor).Commands())
	}
	return asJSON(status)
}

func asJSON[T Status | job.Contention](value T) []byte {
	text, _ := json.MarshalIndent(value, "", "  ") // plain data cannot fail
	return append(text, '\n')
}

// surveyName is never listed, since reading it asks every PE.
const surveyName = ".survey"

// Survey returns what scripts are waiting for, across the job that is mounted at dir.
func Survey(dir string) (c job.Contention, _ error) {
	text, err := os.ReadFile(filepath.Join(dir, surveyName))
	if err != nil {
		return c, err
	}
	return c, json.Unmarshal(text, &c)
}

// document is an open file of text. Reading status from its start again renews it.
type document struct {
	inert
	tree *tree

	mu      sync.Mutex
	node    node
	started bool
}

func (d *document) read(_ context.Context, in *fuse.ReadIn, buffer []byte) (rma.View, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	// The page cache would keep an old status, and cut a new one at the old length. Only a mapping may have one.
	cached := fuseloop.FillsCache(in)
	if changes := d.node.kind == statusFile || d.node.kind == surveyFile; changes && cached && !proc.Thread(in.Pid).MayMap(d.node.inode()) {
		return rma.View{}, syscall.EINVAL
	}
	if !cached && d.started && in.Offset == 0 && d.node.kind == statusFile {
		d.node.text = d.tree.statusText()
	}
	d.started = true
	text := d.tree.text(d.node)
	return rma.View{Data: buffer[:copy(buffer, text[min(in.Offset, uint64(len(text))):])]}, nil
}
