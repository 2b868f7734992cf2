// Package transporttest is the suite that every transport must pass.
package transporttest

import (
	"context"
	"net"
	"sync"
	"testing"

	"shmemfs/heap"
	"shmemfs/keyxchg"
	"shmemfs/transport"
)

// Pair is an initiator connected to a target in one process.
type Pair struct {
	Initiator, Target transport.Transport
	Conn              transport.Conn
	Inbox             *heap.Inbox // the target's
	// Hangup ends the target's side of the connection, and waits until it has.
	Hangup func()
	// CutFabric, if a transport's test sets it, holds up whatever does not travel
	// on the streams, until restore is called.
	CutFabric func() (restore func())

	address  string // of the target
	identity *keyxchg.Identity
	inboxKey transport.Key
}

// Connect joins two transports over real streams on loopback, and closes them when the test ends.
func Connect(t testing.TB, initiator, target transport.Transport) *Pair {
	t.Helper()
	t.Cleanup(initiator.Close)
	t.Cleanup(target.Close)
	identity, err := keyxchg.NewKey().Identity()
	must(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	inbox, err := heap.NewInbox(4)
	must(t, err)
	t.Cleanup(inbox.Close)
	inboxKey, err := target.Export(inbox.Segment)
	must(t, err)
	t.Cleanup(func() { target.Revoke(inbox.Segment) })

	ctx, cancel := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() {
		for {
			socket, err := listener.Accept()
			if err != nil {
				return
			}
			serving.Go(func() { target.Serve(ctx, identity.Server(socket)) })
		}
	})
	pair := &Pair{Initiator: initiator, Target: target, Inbox: inbox, address: listener.Addr().String(), identity: identity, inboxKey: inboxKey, Hangup: func() {
		_ = listener.Close()
		cancel()
		serving.Wait()
	}}
	t.Cleanup(pair.Hangup)
	pair.connect(t, pair.address)
	return pair
}

// connect makes p.Conn a new connection, whose streams go to address.
func (p *Pair) connect(t testing.TB, address string) {
	t.Helper()
	dial := func(ctx context.Context) (transport.Stream, error) {
		socket, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err != nil {
			return nil, err
		}
		return p.identity.Client(socket), nil
	}
	conn, err := p.Initiator.Connect(t.Context(), transport.Peer{Dial: dial, Inbox: p.inboxKey})
	must(t, err)
	t.Cleanup(conn.Close)
	p.Conn = conn
}

// Segment makes a segment on the target and attaches it from the initiator.
func (p *Pair) Segment(t testing.TB, size int64) (*heap.Segment, transport.Region) {
	t.Helper()
	segment := exported(t, p.Target, size, p.Inbox)
	return segment, p.attach(t, segment)
}

func (p *Pair) attach(t testing.TB, segment *heap.Segment) transport.Region {
	t.Helper()
	key, err := p.Target.Export(segment)
	must(t, err)
	region, err := p.Conn.Attach(key)
	must(t, err)
	t.Cleanup(region.Close)
	return region
}

func exported(t testing.TB, by transport.Transport, size int64, inbox *heap.Inbox) *heap.Segment {
	t.Helper()
	segment, err := heap.New("test", size, inbox)
	must(t, err)
	t.Cleanup(segment.Close)
	_, err = by.Export(segment)
	must(t, err)
	t.Cleanup(func() { by.Revoke(segment) })
	return segment
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
