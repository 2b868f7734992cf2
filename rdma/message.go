//go:build cgo

package rdma

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"syscall"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/rdma/internal/ibv"
	"shmemfs/transport"
)

// Ops travel by SEND, since they must run on a CPU of the owner's host. A request
// is the segment's number and the ops. A reply is an errno and each op's result.
const (
	requestBytes  = messageBytes - replyBytes
	replyBytes    = 8 + 8*opsPerMessage
	opsPerMessage = (messageBytes - 16) / (heap.OpSize + 8)
)

var order = binary.LittleEndian

// ask has the target run at most opsPerMessage ops.
func (e *endpoint) ask(ctx context.Context, segment uint64, ops []heap.Op) error {
	if err := transport.Acquire(ctx, e.asking); err != nil {
		return err
	}
	s, err := takeSlot(ctx, e.rail.messages)
	if err != nil {
		<-e.asking
		return err
	}
	code, err := e.roundTrip(ctx, s, segment, ops)
	if errors.Is(err, errStopped) {
		e.finishInBackground([]*slot{s, s.twin}, func() { e.endRequest(s) })
		return context.Cause(ctx)
	}
	defer e.endRequest(s)
	if err != nil {
		return e.failure()
	}
	return transport.Refusal(code)
}

func (e *endpoint) endRequest(s *slot) {
	s.disarm()
	s.twin.disarm()
	e.rail.messages <- s
	<-e.asking
}

// roundTrip sends ops from the slot, and fills in their results. It fails as await does.
func (e *endpoint) roundTrip(ctx context.Context, s *slot, segment uint64, ops []heap.Op) (syscall.Errno, error) {
	question, answer := s.buffer[:8+len(ops)*heap.OpSize], s.buffer[requestBytes:]
	order.PutUint64(question, segment)
	for i := range ops {
		ops[i].Encode(question[8+i*heap.OpSize:])
	}
	err := e.use(func() error {
		if err := e.qp.Receive(s.arm(), answer, e.rail.region.LKey); err != nil {
			return err
		}
		return e.send(s.twin.arm(), question, ibv.Solicited)
	})
	if err != nil {
		return 0, err
	}
	c, err := e.await(ctx, s)
	if err != nil {
		return 0, err
	}
	// The buffer is the device's until the SEND too has completed.
	if _, err := e.await(ctx, s.twin); err != nil {
		return 0, err
	}
	if c.Length != 8+8*len(ops) {
		e.end(errors.New("malformed reply"))
		return 0, errBroken
	}
	for i := range ops {
		ops[i].Result = order.Uint64(answer[8+8*i:])
	}
	return syscall.Errno(order.Uint64(answer)), nil
}

// send signals every message, since only a completion frees its place in the queue.
func (e *endpoint) send(id uint64, message []byte, flags uint32) error {
	if len(message) <= e.qp.Inline {
		flags |= ibv.Inline
	}
	return e.qp.Post([]ibv.Work{{ID: id, Opcode: ibv.Send, Flags: flags | ibv.Signaled, Local: ibv.Address(message), Length: uint32(len(message)), LKey: e.rail.region.LKey}})
}

// answer runs the request in an inbound buffer, and sends the buffer back with the reply.
func (r *rail) answer(c ibv.Completion, index uint64) {
	e, count := r.endpoint(c.QueuePair), (c.Length-8)/heap.OpSize
	if c.Status != ibv.Success || e == nil || count < 1 || count > opsPerMessage {
		e.fail(errors.New("malformed request"))
		r.relisten(index)
		return
	}
	buffer := r.inboundBuffer(index)
	var room [opsPerMessage]heap.Op
	ops := room[:count]
	for i := range ops {
		ops[i].Decode(buffer[8+i*heap.OpSize:])
	}
	if slices.ContainsFunc(ops, func(op heap.Op) bool { return op.Kind == heap.Zero }) {
		go e.perform(index, slices.Clone(ops)) // it may be long, and the poller has other work
	} else {
		e.perform(index, ops)
	}
}

func (e *endpoint) perform(index uint64, ops []heap.Op) {
	r, buffer := e.rail, e.rail.inboundBuffer(index)
	e.mu.Lock()
	e.replying[index] = true
	e.mu.Unlock()
	err := e.use(func() error {
		segment, err := r.owner.exports.Retain(order.Uint64(buffer))
		if err == nil {
			err = segment.Apply(ops)
			segment.Release()
		}
		order.PutUint64(buffer, uint64(errno.Of(err)))
		for i := range ops {
			order.PutUint64(buffer[8+8*i:], ops[i].Result)
		}
		return e.send(workID(reply, index, 0), buffer[:8+8*len(ops)], 0)
	})
	if err != nil {
		e.replied(index)
	}
}

// replied returns a buffer to the receive queue, if e, which may be nil, still has it.
func (e *endpoint) replied(index uint64) {
	if e == nil {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.replying[index] {
		delete(e.replying, index)
		e.rail.relisten(index)
	}
}

func (r *rail) relisten(index uint64) {
	if err := r.listen(index); err != nil {
		r.owner.options.Log.Error("an RDMA receive buffer was lost", "device", r.choice.Device, "error", err)
	}
}
