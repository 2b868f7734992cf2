//go:build cgo

package rdma

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"net/netip"

	"shmemfs/internal/errno"
	"shmemfs/keyxchg/rpc"
	"shmemfs/rdma/internal/ibv"
	"shmemfs/transport"
)

// The initiator and then the target send a greeting, with an offer for each rail.
// Each connects its queue pairs, and the target sends an empty greeting when its are ready.
type greeting struct {
	Problem          string
	OutOfDescriptors bool // is the problem, and so may pass
	Offers           []offer
}

// offer is one end of one rail.
type offer struct {
	Name         string
	LinkLayer    LinkLayer
	CM           bool
	MTU, Reads   int
	MessageBytes int64

	// These connect the queue pairs without the connection manager.
	LID            uint16
	GID            GID
	NeedsGRH       bool
	QueuePair, PSN uint32

	// The target fills these in when the connection manager is used.
	Listener netip.AddrPort
	Token    ibv.Token
}

// side is one end of one rail while it connects.
type side struct {
	rail     *rail
	choice   Choice
	target   bool
	offer    offer
	listener *ibv.ID
	endpoint *endpoint
}

func (r *rail) prepare(target bool) (*side, error) {
	choice, err := r.current()
	if err != nil {
		return nil, err
	}
	const mostReads = 16
	s := &side{rail: r, choice: choice, target: target, offer: offer{
		Name: choice.Name(), LinkLayer: choice.LinkLayer, CM: choice.CM, MTU: choice.MTU, MessageBytes: choice.Limits.MessageBytes,
		Reads: min(choice.Limits.ReadsAsInitiator, choice.Limits.ReadsAsTarget, mostReads),
		LID:   choice.LID, GID: choice.GID, NeedsGRH: choice.NeedsGRH, PSN: mathrand.Uint32N(1 << 24),
	}}
	switch {
	case !choice.CM:
		qp, err := r.domain.NewQueuePair(shape(target))
		if err != nil {
			return nil, err
		}
		s.endpoint, s.offer.QueuePair = r.adopt(qp, target), qp.Number
	case target:
		_, _ = rand.Read(s.offer.Token[:])
		s.listener, s.offer.Listener, err = ibv.Listen(choice.Address)
	}
	return s, err
}

func (s *side) close() {
	if s.listener != nil {
		s.listener.Close()
	}
	if s.endpoint != nil {
		s.endpoint.close()
	}
}

func (mine offer) check(theirs offer) error {
	switch {
	case mine.LinkLayer != theirs.LinkLayer:
		return fmt.Errorf("%s is %s and its peer %s is %s: choose ports on one fabric with device=", mine.Name, mine.LinkLayer, theirs.Name, theirs.LinkLayer)
	case mine.CM != theirs.CM:
		return errors.New("only one of the two PEs has connect=cm: give both the same")
	case !mine.CM && (mine.GID.Type != theirs.GID.Type || mine.GID.Address.Is4In6() != theirs.GID.Address.Is4In6()):
		return fmt.Errorf("GID %s cannot talk to GID %s: choose two of one kind with gid_index=", mine.GID, theirs.GID)
	case min(theirs.MTU/256, theirs.Reads, int(theirs.MessageBytes/messageBytes)) < 1:
		return fmt.Errorf("%s has limits that are too low to use", theirs.Name)
	}
	return nil
}

func (s *side) connect(ctx context.Context, theirs offer) error {
	mine, c := s.offer, s.choice
	reads := min(mine.Reads, theirs.Reads)
	if c.CM {
		if err := s.connectByCM(ctx, theirs, reads); err != nil {
			return err
		}
	} else if err := s.endpoint.qp.Connect(ibv.Path{
		Port: c.Number, PKeyIndex: c.PKeyIndex, GIDIndex: c.GID.Index, SL: c.SL, MTU: min(mine.MTU, theirs.MTU), Reads: reads,
		Global: c.LinkLayer == RoCE || mine.NeedsGRH || theirs.NeedsGRH || subnet(mine.GID) != subnet(theirs.GID), Shared: s.target,
		PSN: mine.PSN, PeerPSN: theirs.PSN, PeerQueuePair: theirs.QueuePair, PeerLID: theirs.LID, PeerGID: theirs.GID.Address.As16(),
	}); err != nil {
		return fmt.Errorf("%s, GID %s, to GID %s: %w", mine.Name, mine.GID, theirs.GID, err)
	}
	s.endpoint.longest = min(mine.MessageBytes, theirs.MessageBytes)
	return nil
}

func subnet(g GID) netip.Prefix { return netip.PrefixFrom(g.Address, 64).Masked() }

func (s *side) connectByCM(ctx context.Context, theirs offer, reads int) (err error) {
	id, token := s.listener, (*ibv.Token)(nil)
	if s.target {
		err = id.Await(ctx, s.offer.Token)
	} else {
		id, err = ibv.Resolve(ctx, s.choice.Address, theirs.Listener)
		if err != nil {
			return err
		}
		defer id.Close()
		token = &theirs.Token
	}
	if err != nil {
		return err
	}
	qp, err := id.NewQueuePair(s.rail.domain, shape(s.target))
	if err != nil {
		return err
	}
	s.endpoint = s.rail.adopt(qp, s.target)
	return qp.Establish(ctx, reads, token)
}

// handshake is one end of a connection's set-up. Rails pair up in order.
type handshake struct {
	stream transport.Stream
	sides  []*side
}

func (h *handshake) prepare(rails []*rail, target bool) (mine greeting, _ error) {
	for _, r := range rails {
		s, err := r.prepare(target)
		if err != nil {
			return mine, err
		}
		h.sides, mine.Offers = append(h.sides, s), append(mine.Offers, s.offer)
	}
	return mine, nil
}

func (h *handshake) receive() (greeting, error) {
	theirs, err := rpc.Receive[greeting](h.stream)
	if err == nil && theirs.OutOfDescriptors {
		err = errno.OutOfDescriptors("that PE")
	} else if err == nil && theirs.Problem != "" {
		err = errors.New("on the PE, " + theirs.Problem)
	}
	return theirs, err
}

// match drops the rails that the peer lacks.
func (h *handshake) match(theirs greeting) error {
	if len(theirs.Offers) == 0 {
		return errors.New("the peer offered no port")
	}
	for len(h.sides) > len(theirs.Offers) {
		h.sides[len(h.sides)-1].close()
		h.sides = h.sides[:len(h.sides)-1]
	}
	for i, s := range h.sides {
		if err := s.offer.check(theirs.Offers[i]); err != nil {
			return err
		}
	}
	return nil
}

func (h *handshake) connect(ctx context.Context, theirs greeting) error {
	for i, s := range h.sides {
		if err := s.connect(ctx, theirs.Offers[i]); err != nil {
			return err
		}
	}
	return nil
}

func (h *handshake) initiate(ctx context.Context, rails []*rail) error {
	mine, err := h.prepare(rails, false)
	if err != nil {
		return err
	}
	if err := rpc.Send(h.stream, mine); err != nil {
		return err
	}
	theirs, err := h.receive()
	if err != nil {
		return err
	}
	if err := h.match(theirs); err != nil {
		return err
	}
	if err := h.connect(ctx, theirs); err != nil {
		return err
	}
	_, err = h.receive()
	return err
}

func (h *handshake) accept(ctx context.Context, rails []*rail) error {
	theirs, err := h.receive()
	if err != nil {
		return err
	}
	mine, err := h.prepare(rails, true)
	if err == nil {
		err = h.match(theirs)
	}
	if err == nil {
		err = rpc.Send(h.stream, mine)
	}
	if err == nil {
		err = h.connect(ctx, theirs)
	}
	if err != nil {
		return errors.Join(err, rpc.Send(h.stream, greeting{Problem: err.Error(), OutOfDescriptors: errno.IsOutOfDescriptors(err)}))
	}
	return rpc.Send(h.stream, greeting{})
}

func (h *handshake) close() {
	_ = h.stream.Close()
	for _, s := range h.sides {
		s.close()
	}
}
