package job

import (
	"context"

	"shmemfs/internal/block"
	"shmemfs/job/collective"
	"shmemfs/job/peer"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// These are for a job whose PEs each run one command, and end together.

const abortJob rpc.Method[int, rpc.None] = "abort"

// AwaitEveryone returns once every PE is up.
func (j *Job) AwaitEveryone(ctx context.Context) error {
	_, err := j.Peers.Await(ctx, j.Peers.Everyone()...)
	return err
}

// Finish blocks until every PE has called it.
func (j *Job) Finish(ctx context.Context) error {
	if err := j.Teams.Barrier(ctx, collective.Call{Line: "finish", Private: true}); err != nil {
		return err
	}
	// Nobody leaves until everyone is through that barrier, so a departure can fail only this one.
	_ = j.Teams.Barrier(ctx, collective.Call{Line: "leave", Private: true})
	return nil
}

// Abort gives every PE that can be reached an exit status.
func (j *Job) Abort(status int) {
	if _, err := peer.Call(j.Peers.Life(), j.Peers, 0, abortJob, status); err != nil {
		_ = peer.TellBelow(j.Peers, 0, abortJob, status)
	}
}

func (j *Job) aborted(_ context.Context, status int) (rpc.None, error) {
	_ = peer.TellBelow(j.Peers, j.Peers.PE(), abortJob, status)
	select {
	case j.aborts <- status:
	default:
	}
	return rpc.None{}, nil
}

// Aborted gives the status of the first Abort.
func (j *Job) Aborted() <-chan int { return j.aborts }

// AwaitLoss blocks until a PE is down, and says which.
func (j *Job) AwaitLoss(ctx context.Context) error {
	for {
		changed := j.Peers.Changed()
		for pe := range j.Peers.NPEs() {
			if m := j.Peers.Member(pe); m.State == keyxchg.Down {
				return m.DownError()
			}
		}
		if err := block.Until(ctx, changed); err != nil {
			return err
		}
	}
}
