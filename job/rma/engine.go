// Package rma is remote memory access: gets, puts, atomics, waits, copies, broadcasts and
// locks. It alone decides in what order they take effect.
//
// # The rule of order
//
// An operation starts only when every write that has already returned to its caller has
// landed, or never will. A get or a put waits for those to its own PE. Whatever can tell
// another PE to go and look (a ctl line, fsync, letting go of a lock) waits for those to all PEs.
//
// Most writes land before they return, so there is usually nothing to wait for. Two kinds
// return sooner: a pipelined put, and a write whose caller has abandoned it, because of a
// signal or a timeout, while its peer was silent. order.go keeps track of both.
//
// An operation waits once, before it starts. Its steps, such as the many gets of a gather,
// use Unordered files and wait for nothing, so they can never wait for their own operation.
//
// # Contexts
//
// Until an operation starts, the end of its context cancels it, and it has no effect. After
// that only interrupt.Abandoned matters. It stops all that writes to this host's memory, since
// a program that maps that memory cannot be made to wait. A write that is on its way to another
// host goes on, for no longer than the job's timeout, and later operations wait for it.
package rma

import (
	"context"
	"errors"
	"sync"
	"syscall"

	"shmemfs/heap"
	"shmemfs/internal/parallel"
	"shmemfs/job/peer"
	"shmemfs/job/rma/locks"
	"shmemfs/job/state"
)

// Engine runs one PE's operations. It is safe for concurrent use.
type Engine struct {
	net       *peer.Network
	catalogue *state.Catalogue
	lost      lostParts

	order    order
	traffic  []traffic // for each PE
	watcher  watcher
	stage    []byte     // holds the chunks of broadcasts that this PE passes on
	slots    chan int64 // the offsets of its free chunks
	tables   lockTables // the locks on this PE's files
	holdings holdings   // the locks that this PE's processes hold
}

// New makes an engine, and has the network answer its calls.
func New(net *peer.Network, catalogue *state.Catalogue, inbox *heap.Inbox) *Engine {
	e := &Engine{net: net, catalogue: catalogue, traffic: make([]traffic, net.NPEs())}
	e.order.queues = map[int]*queue{}
	e.watcher.inbox = inbox
	e.tables.byFile = map[lockedFile]*locks.Table{}
	e.holdings.byOwner = map[ownerKey]map[*Locks]*holding{}
	e.stage = catalogue.StageBytes()
	e.slots = make(chan int64, catalogue.Stage.Size()/chunkSize)
	for slot := range int64(cap(e.slots)) {
		e.slots <- slot * chunkSize
	}
	peer.Handle(net, coverPart, e.answerCover)
	peer.Handle(net, pullSpans, e.pull)
	peer.Handle(net, relayChunk, e.relay)
	peer.Handle(net, awaitWord, e.answerWait)
	peer.Handle(net, setLock, e.setLock)
	peer.Handle(net, testLock, e.testLock)
	peer.Handle(net, finishCloses, e.finishCloses)
	net.OnSessionEnd(e.tables.forget)
	return e
}

// Close waits for the engine's own thread. No other call may be in progress.
func (e *Engine) Close() { e.watcher.running.Wait() }

// EachPE runs do for each index of pes, to move about that many bytes to or from that PE.
// It uses goroutines only where they would pay for themselves.
func (e *Engine) EachPE(pes []int, bytes int64, do func(i int) error) error {
	const worthAGoroutine = 64 << 10
	far := 0
	for i := 0; i < len(pes) && far < 2; i++ {
		if !e.net.IsNear(pes[i]) {
			far++
		}
	}
	if bytes < worthAGoroutine && far < 2 {
		return parallel.InOrder(len(pes), do)
	}
	return parallel.Each(len(pes), do)
}

// Uncertain marks the failure of an operation that may have happened, wholly or in part.
type Uncertain struct{ error }

func (u *Uncertain) Unwrap() error { return u.error }

// MayHaveHappened marks err, unless it is nil, as Uncertain.
func MayHaveHappened(err error) error {
	if err == nil || errors.Is(err, syscall.ESTALE) { // it does not matter what became of a segment that is gone
		return err
	}
	return &Uncertain{err}
}

// ended is a context that has already ended.
var ended = sync.OnceValue(func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
})
