package peer

import (
	"context"
	"sync"

	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

type callerKey struct{}

// Handle makes this PE answer a method. It must come before Join.
func Handle[In, Out any](n *Network, method rpc.Method[In, Out], handle func(context.Context, In) (Out, error)) {
	method.Handle(n.handlers, handle)
}

// Caller is the PE that made the call whose handler was given ctx.
func Caller(ctx context.Context) int { return ctx.Value(callerKey{}).(int) }

// Methods lists the calls that this PE answers.
func (n *Network) Methods() []string { return n.handlers.Names() }

// Call runs a method on any PE, this one included.
func Call[In, Out any](ctx context.Context, n *Network, pe int, method rpc.Method[In, Out], in In) (out Out, err error) {
	if pe == n.PE() {
		return method.Invoke(context.WithValue(ctx, callerKey{}, pe), n.handlers, in)
	}
	l, err := n.Link(ctx, pe)
	if err != nil {
		return out, err
	}
	return CallOver(ctx, l, method, in)
}

// CallOver runs a method over one particular link, and fails if that has ended.
func CallOver[In, Out any](ctx context.Context, l *Link, method rpc.Method[In, Out], in In) (Out, error) {
	return method.Call(ctx, l.client, in)
}

// FanOut passes something down the job's tree, whose root is PE 0. It runs visit for all of
// pe's children at once, and visit asks each child to do the same for its own children.
//
// When visit reports that it did not reach a child, FanOut visits that child's children
// itself, so that one dead PE does not cut off a subtree. bypassed counts such PEs between pe and the child.
func (n *Network) FanOut(pe int, visit func(child, bypassed int) (reached bool)) {
	var visits sync.WaitGroup
	var below func(pe, bypassed int)
	below = func(pe, bypassed int) {
		for _, child := range keyxchg.Children(pe, n.NPEs()) {
			visits.Go(func() {
				if !visit(child, bypassed) {
					below(child, bypassed+1)
				}
			})
		}
	}
	below(pe, 0)
	visits.Wait()
}
