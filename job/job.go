// Package job puts one PE's layers together, and describes the job for status.
// The work is done in the packages beneath it, which docs/development.md introduces.
package job

import (
	"context"
	"sync/atomic"

	"shmemfs/job/collective"
	"shmemfs/job/files"
	"shmemfs/job/peer"
	"shmemfs/job/rma"
	"shmemfs/job/state"
)

// Job is one PE's view of a running job. It is safe for concurrent use.
type Job struct {
	Peers     *peer.Network
	Catalogue *state.Catalogue
	RMA       *rma.Engine
	Files     *files.Store
	Teams     *collective.Teams

	kept  keptFiles
	lines atomic.Pointer[func() Lines]
}

// New makes a PE that can use its own memory, which it takes over. It reaches the others after Join.
func New(config peer.Config, memory state.Memory) (*Job, error) {
	peers, err := peer.New(config)
	if err != nil {
		return nil, err
	}
	catalogue, err := state.New(peers, memory)
	if err != nil {
		peers.Leave()
		return nil, err
	}
	engine := rma.New(peers, catalogue, memory.Inbox)
	j := &Job{
		Peers: peers, Catalogue: catalogue, RMA: engine, Files: files.New(peers, catalogue, engine),
		Teams: collective.New(peers, catalogue, engine, memory.Inbox),
	}
	peer.Handle(peers, keepFiles, j.kept.add)
	peer.Handle(peers, askContention, j.survey)
	return j, nil
}

// Join enters the job, trying until ctx ends or it is refused.
func (j *Job) Join(ctx context.Context) error { return j.Catalogue.Group.Join(ctx) }

// AwaitEveryone returns once every PE is up.
func (j *Job) AwaitEveryone(ctx context.Context) error {
	_, err := j.Peers.Await(ctx, j.Peers.Everyone()...)
	return err
}

// Close leaves the job and frees everything. No other call may be in progress.
func (j *Job) Close() {
	j.Peers.Leave()
	j.Peers.Wait()
	j.RMA.Close()
	j.Catalogue.Close()
	j.Peers.Close()
}
