//go:build cgo

package rdma

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"syscall"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/parallel"
	"shmemfs/rdma/internal/ibv"
	"shmemfs/transport"
)

// verbs implements transport.Transport over reliable connections.
type verbs struct {
	options Options
	rails   []*rail
	exports transport.Exports

	registering sync.Mutex // held while memory is pinned, which is too slow to do under mu
	mu          sync.RWMutex
	registered  map[uint64]*registration // by the address of the memory
	lockedBytes int64
}

// registration is a segment, pinned on every rail.
type registration struct {
	key     transport.Key
	regions []ibv.Region
	size    int64
}

type memoryKey struct {
	Number, Address uint64
	Size            int64
	RKeys           []uint32 // by rail
}

// New opens the rails. Queue pairs are made as peers are first used.
func New(options Options) (transport.Transport, error) {
	v := &verbs{options: options, registered: map[uint64]*registration{}}
	for _, choice := range options.Rails {
		r, err := openRail(v, choice)
		if err != nil {
			v.Close()
			return nil, explain(fmt.Errorf("%s: %w", choice.Name(), err), v.need(options.HeapSize))
		}
		v.mu.Lock()
		v.rails = append(v.rails, r)
		v.mu.Unlock()
	}
	return v, nil
}

// need is the memory that would be locked after registering more bytes. The kernel counts it once for each rail.
func (v *verbs) need(more int64) int64 {
	return (BufferBytes + v.lockedBytes + more) * int64(len(v.options.Rails))
}

func (*verbs) Name() string { return "verbs" }

func (v *verbs) Describe() string {
	return strings.ReplaceAll(list(v.options.Rails, Choice.Name), ", ", "+")
}

func (v *verbs) Close() {
	for _, r := range v.rails {
		r.close()
	}
}

// eachEndpoint covers every rail of a device, since they may share its events.
func (v *verbs) eachEndpoint(device string, do func(*endpoint)) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	for _, r := range v.rails {
		r.mu.RLock()
		for _, e := range r.endpoints {
			if r.choice.Device == device {
				do(e)
			}
		}
		r.mu.RUnlock()
	}
}

// registration finds the registered segment that buffer is the start of, or gives nil.
func (v *verbs) registration(buffer []byte) *registration {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.registered[ibv.Address(buffer)]
}

func (v *verbs) Export(s *heap.Segment) (transport.Key, error) {
	key := memoryKey{Number: v.exports.Add(s), Address: ibv.Address(s.Bytes()), Size: s.Size(), RKeys: make([]uint32, len(v.rails))}
	if s.Size() == 0 {
		return json.Marshal(key)
	}
	if known := v.registration(s.Bytes()); known != nil {
		return known.key, nil
	}
	v.registering.Lock()
	defer v.registering.Unlock()
	if known := v.registration(s.Bytes()); known != nil {
		return known.key, nil
	}
	if s.OnDisk() {
		return nil, errors.New("a backing file on a disk would not see a NIC's writes: put it on tmpfs or hugetlbfs")
	}
	s.Pin()
	made := &registration{size: s.Size()}
	for i, r := range v.rails {
		region, err := r.domain.Register(s.Bytes(), true)
		if err != nil {
			made.close()
			return nil, explain(fmt.Errorf("%s: %w", r.choice.Name(), err), v.need(s.Size()))
		}
		made.regions, key.RKeys[i] = append(made.regions, region), region.RKey
	}
	made.key, _ = json.Marshal(key) // numbers cannot fail
	v.lockedBytes += made.size
	v.mu.Lock()
	defer v.mu.Unlock()
	v.registered[key.Address] = made
	return made.key, nil
}

func (r *registration) close() {
	for _, region := range r.regions {
		region.Close()
	}
}

func (v *verbs) Revoke(s *heap.Segment) {
	v.exports.Remove(s)
	v.registering.Lock()
	defer v.registering.Unlock()
	if known := v.registration(s.Bytes()); known != nil {
		v.mu.Lock()
		delete(v.registered, ibv.Address(s.Bytes()))
		v.mu.Unlock()
		v.lockedBytes -= known.size
		known.close()
	}
}

// Serve keeps the target's queue pairs for as long as the initiator keeps the stream.
func (v *verbs) Serve(ctx context.Context, stream transport.Stream) {
	h := &handshake{stream: stream}
	defer h.close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	connecting, cancel := context.WithTimeout(ctx, v.options.Timeout)
	defer cancel()
	if err := h.accept(connecting, v.rails); err != nil {
		v.options.Log.Debug("a peer could not connect over verbs", "error", err)
		return
	}
	_, _ = io.Copy(io.Discard, stream)
}

func (v *verbs) Connect(ctx context.Context, peer transport.Peer) (transport.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, v.options.Timeout)
	defer cancel()
	stream, err := peer.Dial(ctx)
	if err != nil {
		return nil, err
	}
	c := &conn{v, handshake{stream: stream}}
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	err = c.initiate(ctx, v.rails)
	if err == nil {
		err = c.probe(peer.Inbox)
	}
	if !stop() && err == nil {
		err = context.Cause(ctx)
	}
	if err != nil {
		c.close()
		return nil, errno.ExplainDescriptors(err)
	}
	return c, nil
}

type conn struct {
	verbs *verbs
	handshake
}

// probe reads a byte on each rail. Queue pairs connect happily between ports that cannot reach each other.
func (c *conn) probe(key transport.Key) error {
	r, err := c.attach(key)
	if err != nil {
		return err
	}
	for rail, s := range c.sides {
		if err := r.moveOn(context.Background(), rail, false, make([]byte, 1), []heap.Span{{Len: 1}}); err != nil {
			return fmt.Errorf("%s does not reach the PE's port (%v): check the fabric, or choose others with device=", s.offer.Name, context.Cause(s.endpoint.life))
		}
	}
	return nil
}

func (c *conn) Close() { c.close() }

func (c *conn) Attach(key transport.Key) (transport.Region, error) { return c.attach(key) }

func (c *conn) attach(key transport.Key) (*region, error) {
	r := &region{conn: c}
	if json.Unmarshal(key, &r.memoryKey) != nil || len(r.RKeys) < len(c.sides) {
		return nil, errno.New(syscall.EPROTO, "malformed verbs memory key")
	}
	return r, nil
}

type region struct {
	conn *conn
	memoryKey
}

var _ transport.Stoppable = (*region)(nil)

func (r *region) Get(local []byte, spans []heap.Span) error {
	return r.GetUntil(context.Background(), local, spans)
}

func (r *region) GetUntil(ctx context.Context, local []byte, spans []heap.Span) error {
	return r.move(ctx, false, local, spans)
}

func (r *region) Put(local []byte, spans []heap.Span) error {
	return r.move(context.Background(), true, local, spans)
}

// move stripes one long span over the rails. Several spans keep to one, and so keep their order.
func (r *region) move(ctx context.Context, put bool, local []byte, spans []heap.Span) error {
	if err := heap.CheckSpans(spans, r.Size); err != nil {
		return err
	}
	const worthStriping = 256 << 10
	rails := len(r.conn.sides)
	if rails == 1 || len(spans) != 1 || spans[0].Len < worthStriping {
		return r.moveOn(ctx, 0, put, local, spans)
	}
	whole, failures := spans[0], make([]error, rails)
	share := (whole.Len + int64(rails) - 1) / int64(rails)
	err := parallel.Stripes(rails, whole.Len, share, func(off, n int64) error {
		rail := int(off / share)
		failures[rail] = r.moveOn(ctx, rail, put, local, []heap.Span{{Local: whole.Local + off, Remote: whole.Remote + off, Len: n}})
		return failures[rail]
	})
	// The caller must hear of a rail that is lost, even if another only stopped.
	if lost := slices.IndexFunc(failures, func(err error) bool { return errors.Is(err, syscall.EHOSTDOWN) }); lost >= 0 {
		return failures[lost]
	}
	return err
}

func (r *region) moveOn(ctx context.Context, rail int, put bool, local []byte, spans []heap.Span) error {
	t := transfer{endpoint: r.conn.sides[rail].endpoint, put: put, local: local, base: r.Address, rkey: r.RKeys[rail]}
	if known := r.conn.verbs.registration(local); known != nil {
		t.direct, t.lkey = true, known.regions[rail].LKey
	}
	return t.run(ctx, spans)
}

func (r *region) Apply(ops []heap.Op) error { return r.ApplyUntil(context.Background(), ops) }

func (r *region) ApplyUntil(ctx context.Context, all []heap.Op) error {
	for ops := range slices.Chunk(all, opsPerMessage) {
		if err := r.conn.sides[0].endpoint.ask(ctx, r.Number, ops); err != nil {
			return err
		}
	}
	return nil
}

func (*region) Close() {}
