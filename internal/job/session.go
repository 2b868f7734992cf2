package job

import (
	"context"
	"sync"
	"syscall"

	"shmemfs/internal/errno"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
	"shmemfs/transport"
)

// session is the far end of a peer's link.
type session struct {
	caller  keyxchg.Caller
	life    context.Context
	end     context.CancelFunc
	streams sync.WaitGroup
	over    chan struct{} // closed when nothing of this session can run any more
}

type sessions struct {
	mu     sync.Mutex
	latest map[int]*session
}

func (j *Job) handlers(from int) rpc.Handlers {
	h := rpc.Handlers{}
	fetchKey.Handle(h, j.giveKey)
	proposeChange.Handle(h, j.order)
	prepareChange.Handle(h, j.prepare)
	finishChange.Handle(h, j.finish)
	recallVerdict.Handle(h, j.recall)
	purgeChange.Handle(h, j.purge)
	relayChunk.Handle(h, func(ctx context.Context, r relay) (rpc.None, error) { return rpc.None{}, j.relay(ctx, from, r) })
	pullSpans.Handle(h, j.pull)
	awaitWord.Handle(h, j.awaitWord)
	setLock.Handle(h, func(ctx context.Context, r lockRequest) (rpc.None, error) { return rpc.None{}, j.setLock(ctx, from, r) })
	abortJob.Handle(h, j.aborted)
	askContention.Handle(h, j.survey)
	testLock.Handle(h, j.testLock)
	return h
}

// serve runs one stream from a peer.
func (j *Job) serve(ctx context.Context, caller keyxchg.Caller, stream *keyxchg.Stream) {
	if caller.Topic.Transport == "" {
		j.serveCalls(ctx, caller, stream)
		return
	}
	t := j.transport(caller.Topic.Transport)
	j.sessions.mu.Lock()
	s := j.sessions.latest[caller.PE]
	current := t != nil && s != nil && s.life.Err() == nil && s.caller.Incarnation == caller.Incarnation && s.caller.Topic.Session == caller.Topic.Session
	if current {
		s.streams.Add(1)
	}
	j.sessions.mu.Unlock()
	if !current {
		_ = stream.Close()
		return
	}
	defer s.streams.Done()
	t.Serve(s.life, stream)
}

func (j *Job) serveCalls(ctx context.Context, caller keyxchg.Caller, stream *keyxchg.Stream) {
	defer func() { _ = stream.Close() }()
	s := &session{caller: caller, over: make(chan struct{})}
	s.life, s.end = context.WithCancel(ctx)
	defer s.end()

	j.sessions.mu.Lock()
	old := j.sessions.latest[caller.PE]
	if old != nil && old.caller.Incarnation == caller.Incarnation && old.caller.Topic.Session > caller.Topic.Session {
		j.sessions.mu.Unlock()
		return
	}
	if j.sessions.latest == nil {
		j.sessions.latest = map[int]*session{}
	}
	j.sessions.latest[caller.PE] = s
	j.sessions.mu.Unlock()
	if old != nil {
		old.end()
		<-old.over
	}

	rpc.Serve(s.life, stream, caller.Timeout, j.handlers(caller.PE))

	j.sessions.mu.Lock()
	s.end()
	j.sessions.mu.Unlock()
	s.streams.Wait()
	for _, segment := range j.Segments() { // only now, so that no put of the holder's lands under the next
		segment.locks.Forget(caller.PE)
	}
	close(s.over)
}

func (j *Job) transport(name string) transport.Transport {
	for _, t := range j.config.Transports {
		if t.Name() == name {
			return t
		}
	}
	return nil
}

type keyRequest struct {
	Segment   ref
	Transport string
}

// keyOffer holds a key, or the reason that this transport cannot carry the segment.
type keyOffer struct {
	Key     transport.Key
	Problem string
}

const fetchKey rpc.Method[keyRequest, keyOffer] = "key"

func (j *Job) giveKey(ctx context.Context, r keyRequest) (keyOffer, error) {
	t := j.transport(r.Transport)
	if t == nil {
		return keyOffer{}, errno.New(syscall.EINVAL, "PE %d has no transport %q", j.PE(), r.Transport)
	}
	segment, err := j.resolve(ctx, r.Segment)
	if err != nil {
		return keyOffer{}, err
	}
	e, err := segment.hold()
	if err != nil {
		return keyOffer{}, err
	}
	defer e.release()
	key, err := t.Export(e.memory)
	if err != nil {
		return keyOffer{Problem: "on the PE, " + err.Error()}, nil
	}
	return keyOffer{Key: key}, nil
}
