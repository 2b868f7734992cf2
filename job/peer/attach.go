package peer

import (
	"context"
	"fmt"
	"sync"
	"syscall"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/keyxchg/rpc"
	"shmemfs/transport"
)

// Ref names a segment to a peer, which must have it at least that long.
type Ref struct {
	ID   uint64
	Size int64
}

// InboxID is the segment that every PE has, and that a transport connects by.
const InboxID = 2

// Attachment is a peer's part of one segment, reached over one link.
type Attachment struct {
	Link      *Link
	Transport transport.Transport
	Region    transport.Region
}

// Attachments is the peers' parts of one segment that this PE has used. The zero value has none.
type Attachments struct {
	mu   sync.RWMutex
	byPE map[int]*Attachment
}

// Over returns the segment's attachment on a link, and makes it at first use.
func (as *Attachments) Over(ctx context.Context, l *Link, segment Ref) (*Attachment, error) {
	pe := l.member.PE
	as.mu.RLock()
	a := as.byPE[pe]
	as.mu.RUnlock()
	if a != nil && a.Link == l {
		return a, nil
	}
	a, err := l.attach(ctx, segment)
	if err != nil {
		return nil, err
	}
	as.mu.Lock()
	defer as.mu.Unlock()
	switch old := as.byPE[pe]; {
	case old != nil && old.Link == l: // another goroutine was quicker
		a.Region.Close()
		return old, nil
	case !l.alive():
		a.Region.Close()
		return nil, l.Err()
	case old != nil:
		old.Region.Close()
	case as.byPE == nil:
		as.byPE = map[int]*Attachment{}
	}
	as.byPE[pe] = a
	return a, nil
}

// Close frees every attachment. Nobody may be using one.
func (as *Attachments) Close() {
	for _, a := range as.byPE {
		a.Region.Close()
	}
	as.byPE = nil
}

// attach reaches a segment by the best route that works for it.
func (l *Link) attach(ctx context.Context, segment Ref) (*Attachment, error) {
	for _, r := range l.routes {
		conn, err := l.connect(ctx, r)
		if err != nil {
			return nil, err
		} else if conn == nil {
			continue
		}
		key, err := l.fetchKey(ctx, r, segment)
		if err != nil {
			return nil, err
		} else if key == nil {
			continue
		}
		region, err := conn.Attach(key)
		if errno.IsOutOfDescriptors(err) {
			return nil, fmt.Errorf("cannot attach the memory of PE %d: %w", l.member.PE, err)
		} else if err != nil {
			return nil, l.Check(err)
		}
		return &Attachment{l, r.transport, region}, nil
	}
	err := errno.New(syscall.EHOSTDOWN, "no transport reaches PE %d: %s", l.member.PE, l.describe().Reason)
	l.client.Close(err) // so that the next call tries each of them again
	return nil, err
}

type keyRequest struct {
	Segment   Ref
	Transport string
}

// keyOffer holds a key, or the reason that this transport cannot carry the segment.
type keyOffer struct {
	Key     transport.Key
	Problem string
}

const askKey rpc.Method[keyRequest, keyOffer] = "key"

// fetchKey gives no key and no error if the route cannot carry the segment.
func (l *Link) fetchKey(ctx context.Context, r *route, segment Ref) (transport.Key, error) {
	offer, err := CallOver(ctx, l, askKey, keyRequest{segment, r.transport.Name()})
	if err == nil && offer.Key == nil {
		l.noteProblem(r, "on the PE, "+offer.Problem)
	}
	return offer.Key, err
}

// OfferMemory lets peers attach this PE's segments. It must come before Join.
// find looks a segment up, and keeps it from being freed while it runs use.
func (n *Network) OfferMemory(find func(ctx context.Context, segment Ref, use func(*heap.Segment)) error) {
	Handle(n, askKey, func(ctx context.Context, r keyRequest) (offer keyOffer, _ error) {
		t := n.transport(r.Transport)
		if t == nil {
			return offer, errno.New(syscall.EINVAL, "PE %d has no transport %q", n.PE(), r.Transport)
		}
		err := find(ctx, r.Segment, func(memory *heap.Segment) {
			if key, err := t.Export(memory); err != nil {
				offer.Problem = err.Error()
			} else {
				offer.Key = key
			}
		})
		return offer, err
	})
}

// Revoke takes back every key to a segment's memory. It must precede closing the memory.
func (n *Network) Revoke(memory *heap.Segment) {
	for _, t := range n.config.Transports {
		t.Revoke(memory)
	}
}

// transport gives nil if this PE has none of that name.
func (n *Network) transport(name string) transport.Transport {
	for _, t := range n.config.Transports {
		if t.Name() == name {
			return t
		}
	}
	return nil
}
