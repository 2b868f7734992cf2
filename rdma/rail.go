//go:build cgo

package rdma

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"shmemfs/internal/spin"
	"shmemfs/rdma/internal/ibv"
)

// rail is one open port. All of its queue pairs share its completion queue, its
// receive queue and its buffers, so an idle peer costs no buffer.
type rail struct {
	owner  *verbs
	choice Choice
	device *ibv.Device
	domain *ibv.Domain
	memory []byte
	region ibv.Region
	undo   []func()

	slots    []slot
	flights  chan *slot // free ones, for reads and writes
	messages chan *slot // free ones, for requests to a peer's CPU
	inbound  []byte     // the shared receive queue's buffers

	background sync.WaitGroup // waits for work that callers gave up

	polling  sync.Mutex
	sleepers atomic.Int32
	served   atomic.Uint64 // requests from peers

	mu        sync.RWMutex
	endpoints map[uint32]*endpoint
}

// slot is a registered buffer, and the wait for the work that uses it.
type slot struct {
	buffer []byte
	index  uint64
	id     atomic.Uint64 // of the awaited completion; 0 if there is none
	twin   *slot         // a message's second wait, for its SEND
	uses   uint64
	armed  bool
	done   chan ibv.Completion
}

// A work request's id is a use count, an index and a role. The count tells a completion
// from one that a destroyed queue pair left behind.
const (
	unawaited = iota
	awaited
	request // a buffer of the shared receive queue
	reply   // the same, being sent back
)

func workID(role, index, use uint64) uint64  { return use<<24 | index<<8 | role }
func splitID(id uint64) (role, index uint64) { return id & 0xff, id >> 8 & 0xffff }

// workError is the status that made a queue pair fail, and the slot of the work that got it.
type workError struct {
	ibv.Status
	slot uint64
}

// arm returns the id of the next completion to wait for.
func (s *slot) arm() uint64 {
	s.uses++
	s.armed = true
	s.id.Store(workID(awaited, s.index, s.uses))
	return s.id.Load()
}

// disarm stops waiting, and returns the completion if that has come.
func (s *slot) disarm() (c ibv.Completion, came bool) {
	came = s.armed && s.id.Swap(0) == 0
	if came {
		c = <-s.done
	}
	s.armed = false
	return c, came
}

// takeSlot waits for a free slot, unless ctx ends first.
func takeSlot(ctx context.Context, free <-chan *slot) (*slot, error) {
	select {
	case s := <-free:
		return s, nil
	default: // only now is ctx's Done channel worth allocating
	}
	select {
	case s := <-free:
		return s, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func openRail(owner *verbs, choice Choice) (_ *rail, err error) {
	r := &rail{owner: owner, choice: choice, endpoints: map[uint32]*endpoint{}}
	defer func() {
		if err != nil {
			r.close()
		}
	}()
	open := ibv.Open
	if choice.CM {
		open = ibv.OpenForCM
	}
	r.device, err = open(choice.Device)
	if err != nil {
		return nil, err
	}
	r.undo = append(r.undo, r.device.Close)
	// Shared, so that a fork never copies it away from under the device.
	r.memory, err = unix.Mmap(-1, 0, BufferBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON)
	if err != nil {
		return nil, err
	}
	r.undo = append(r.undo, func() { _ = unix.Munmap(r.memory) })
	// When a queue pair fails, even its unsignalled work completes.
	r.domain, err = r.device.NewDomain(2*(flightCount*ibv.MostWork+3*messageCount), messageCount)
	if err != nil {
		return nil, err
	}
	r.undo = append(r.undo, r.domain.Close)
	// On iWARP, the answer to a READ arrives as a write.
	r.region, err = r.domain.Register(r.memory, choice.LinkLayer == IWARP)
	if err != nil {
		return nil, err
	}
	r.undo = append(r.undo, r.region.Close)
	if err := r.divideMemory(); err != nil {
		return nil, err
	}
	return r, errors.Join(r.start(r.domain.Completions, r.pump), r.start(r.device.Events, r.followEvents))
}

func (r *rail) divideMemory() error {
	r.slots = make([]slot, flightCount+2*messageCount)
	r.flights, r.messages = make(chan *slot, flightCount), make(chan *slot, messageCount)
	rest := r.memory
	for i := range r.slots {
		s := &r.slots[i]
		s.index, s.done = uint64(i), make(chan ibv.Completion, 1)
		if i < flightCount {
			s.buffer, rest = rest[:flightBytes], rest[flightBytes:]
			r.flights <- s
		} else if i < flightCount+messageCount {
			s.buffer, s.twin, rest = rest[:messageBytes], &r.slots[i+messageCount], rest[messageBytes:]
			r.messages <- s
		}
	}
	r.inbound = rest
	for index := range uint64(messageCount) {
		if err := r.listen(index); err != nil {
			return err
		}
	}
	return nil
}

func (r *rail) inboundBuffer(index uint64) []byte {
	return r.inbound[index*messageBytes:][:messageBytes]
}

func (r *rail) listen(index uint64) error {
	return r.domain.Receive(workID(request, index, 0), r.inboundBuffer(index), r.region.LKey)
}

// start runs a goroutine until the rail closes its signal.
func (r *rail) start(open func() (ibv.Signal, error), run func(ibv.Signal)) error {
	signal, err := open()
	if err != nil {
		return err
	}
	var running sync.WaitGroup
	running.Go(func() { run(signal) })
	r.undo = append(r.undo, func() {
		_ = signal.Close()
		running.Wait()
	})
	return nil
}

func (r *rail) close() {
	r.background.Wait()
	for i := len(r.undo) - 1; i >= 0; i-- {
		r.undo[i]()
	}
}

// pump is the goroutine that takes completions off the queue for callers that are asleep, and
// for peers' requests. While no caller sleeps, only a request or a failure wakes it.
func (r *rail) pump(signal ibv.Signal) {
	for seen := uint64(0); ; {
		for served := r.served.Load(); served != seen; served = r.served.Load() {
			seen = served // a peer that has asked once is likely to ask again
			spin.Until(r.owner.options.Spin, func() bool { return r.tryPoll() && r.served.Load() != seen })
		}
		r.notify(0)
		if r.served.Load() == seen && r.domain.AwaitCompletion(signal) != nil {
			return
		}
	}
}

// notify adds to the count of sleeping callers, and asks the device to wake pump: for every
// completion if any caller sleeps, and otherwise for requests only. It then polls, since a
// completion that is already in the queue wakes nobody.
func (r *rail) notify(newSleepers int32) {
	r.polling.Lock()
	defer r.polling.Unlock()
	r.domain.Notify(r.sleepers.Add(newSleepers) > 0)
	for r.domain.Poll(r.dispatch) > 0 {
	}
}

func (r *rail) tryPoll() bool {
	if r.polling.TryLock() {
		defer r.polling.Unlock()
		r.domain.Poll(r.dispatch)
	}
	return true
}

func (r *rail) dispatch(c ibv.Completion) {
	role, index := splitID(c.ID)
	if c.Status != ibv.Success && c.Status != ibv.Flushed {
		r.endpoint(c.QueuePair).fail(workError{c.Status, index})
	}
	switch role {
	case awaited:
		if s := &r.slots[index]; s.id.CompareAndSwap(c.ID, 0) {
			s.done <- c
		}
	case request:
		r.served.Add(1)
		r.answer(c, index)
	case reply:
		r.endpoint(c.QueuePair).replied(index)
	}
}

// endpoint gives nil for a queue pair that has gone.
func (r *rail) endpoint(number uint32) *endpoint {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.endpoints[number]
}

func (r *rail) followEvents(signal ibv.Signal) {
	for {
		event, err := r.device.NextEvent(signal)
		if err != nil {
			return
		}
		if event.QueuePair == 0 { // only logged: if a port goes down, work in flight fails by itself and idle pairs survive
			r.owner.options.Log.Warn("an RDMA device reports an event", "device", r.choice.Device, "event", event.Name)
		}
		r.owner.eachEndpoint(r.choice.Device, func(e *endpoint) {
			switch mine := e.qp.Number == event.QueuePair; {
			case event.Fatal && (mine || event.QueuePair == 0):
				e.fail(errors.New(event.Name))
			case event.Drained && mine:
				e.markDrained()
			}
		})
	}
}

// current works out the rail's settings afresh, since its port's state, LID and GIDs may have changed.
func (r *rail) current() (Choice, error) {
	ports, err := describe(r.device, r.choice.Device, r.choice.Index)
	if err != nil {
		return Choice{}, err
	}
	choice, err := configure(ports[r.choice.Number-1], r.owner.options.Wishes)
	if err != nil {
		return Choice{}, fmt.Errorf("%s %w", r.choice.Name(), err)
	}
	return choice, nil
}
