package job

import (
	"context"

	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// These are for a job whose PEs each run one command, and end together.

const abortJob rpc.Method[int, rpc.None] = "abort"

// AwaitEveryone returns once every PE is up.
func (j *Job) AwaitEveryone(ctx context.Context) error {
	_, err := j.node.Await(ctx, j.Everyone()...)
	return err
}

// Finish blocks until every PE has called it.
func (j *Job) Finish(ctx context.Context) error {
	if err := j.Barrier(ctx, Collective{Line: "finish", private: true}); err != nil {
		return err
	}
	// Nobody leaves until everyone is through that barrier, so a departure can fail only this one.
	_ = j.Barrier(ctx, Collective{Line: "leave", private: true})
	return nil
}

// Abort gives every PE that can be reached an exit status.
func (j *Job) Abort(status int) {
	if _, err := call(j.life, j, 0, abortJob, status); err != nil {
		_ = tellBelow(j, 0, abortJob, status)
	}
}

func (j *Job) aborted(_ context.Context, status int) (rpc.None, error) {
	_ = tellBelow(j, j.PE(), abortJob, status)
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
		changed := j.node.Changed()
		for pe := range j.NPEs() {
			if m := j.node.Member(pe); m.State == keyxchg.Down {
				return m.DownError()
			}
		}
		if err := await(ctx, changed); err != nil {
			return err
		}
	}
}
