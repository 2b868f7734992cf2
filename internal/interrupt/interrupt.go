// Package interrupt lets a context say how badly its caller wants a request to end.
//
// A request's own context ends at the first signal that should interrupt a system
// call. That is enough to end a wait, which can simply be asked for again. Work that
// cannot be repeated carries on, and watches one of two later stages instead:
//
//	ctx             a signal that a program may well handle and then retry, such as SIGALRM
//	Terminated(ctx) SIGINT, SIGTERM, SIGHUP, SIGQUIT, or a signal that kills
//	Abandoned(ctx)  the caller is about to be answered, whether or not the work has ended
//
// For an ordinary context, all three are the context itself.
package interrupt

import "context"

// Stage is how far an interruption has gone.
type Stage int

// The stages, in the order in which they come.
const (
	StageSignalled Stage = iota
	StageTerminated
	StageAbandoned
)

// Source makes the context of a request, and ends its stages.
type Source struct {
	ctx    context.Context
	stages [StageAbandoned + 1]context.Context
	ends   [StageAbandoned + 1]context.CancelCauseFunc
}

type sourceKey struct{}

// New returns a source whose stages also end when the same stages of parent do.
// Call Close when it is no longer needed.
func New(parent context.Context) *Source {
	s := new(Source)
	for stage := range s.stages {
		s.stages[stage], s.ends[stage] = context.WithCancelCause(at(parent, Stage(stage)))
	}
	s.ctx = context.WithValue(s.stages[StageSignalled], sourceKey{}, s)
	return s
}

// Context is what the request's handler gets.
func (s *Source) Context() context.Context { return s.ctx }

// EndUpTo ends a stage and those before it. A nil cause is context.Canceled.
func (s *Source) EndUpTo(stage Stage, cause error) {
	for _, end := range s.ends[:stage+1] {
		end(cause)
	}
}

// Close ends every stage.
func (s *Source) Close() { s.EndUpTo(StageAbandoned, nil) }

func at(ctx context.Context, stage Stage) context.Context {
	if s, ok := ctx.Value(sourceKey{}).(*Source); ok && stage != StageSignalled {
		return s.stages[stage]
	}
	return ctx
}

// Terminated ends when the caller has been told to stop what it is doing.
func Terminated(ctx context.Context) context.Context { return at(ctx, StageTerminated) }

// Abandoned ends when the caller stops waiting for the outcome.
func Abandoned(ctx context.Context) context.Context { return at(ctx, StageAbandoned) }
