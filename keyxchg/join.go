package keyxchg

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"time"

	"shmemfs/internal/block"
	"shmemfs/keyxchg/rpc"
)

// adoptionTime is how long a PE gives the tree to find it a parent.
const adoptionTime = time.Second

func (n *Node) joinRoot(ctx context.Context) (listeners []net.Listener, err error) {
	listenOnce := func(stream net.Conn) error {
		if listeners != nil {
			return nil
		}
		listener, err := n.listen(n.listenHost(stream), "0")
		if err != nil {
			return &Refusal{error: err}
		}
		listeners = append(listeners, listener)
		return nil
	}
	for delay := time.Millisecond; ; delay = min(delay+delay/2, 250*time.Millisecond) {
		admitted, attemptErr := n.claim(ctx, n.config.Timeout, listenOnce)
		if attemptErr == nil {
			n.adopt(admitted)
			return listeners, nil
		}
		if _, final := errors.AsType[*Refusal](attemptErr); final {
			return listeners, attemptErr
		}
		if err == nil || ctx.Err() == nil {
			err = attemptErr
		}
		if block.For(ctx, delay) != nil {
			return listeners, fmt.Errorf("PE 0 of job %q did not answer at %s (%w): mount it with pe=0 first, or raise timeout=", n.config.Job, n.config.Rendezvous, err)
		}
	}
}

// listenHost chooses where to listen, given a connection to PE 0.
func (n *Node) listenHost(stream net.Conn) string {
	address, overTCP := stream.LocalAddr().(*net.TCPAddr)
	switch {
	case !overTCP:
		return loopback
	case n.config.Listen != "":
		return n.config.Listen
	case n.config.Rendezvous.varies() && (address.IP.IsLoopback() || address.IP.Equal(stream.RemoteAddr().(*net.TCPAddr).IP)):
		return "" // beside PE 0, so others come by whichever address leads them to PE 0
	}
	return address.AddrPort().Addr().Unmap().String()
}

func (n *Node) dialRoot(ctx context.Context, why purpose, patience time.Duration) (*Stream, error) {
	at := n.config.Rendezvous
	if at.Spare > 0 {
		patience = min(patience, max(patience/time.Duration(at.Spare), 3*n.lastChance())) // a stranger may never answer
	}
	var problem error
	for spare := range at.Spare + 1 {
		network, address := Rendezvous{Host: at.Host, Port: at.Port + spare}.address(n.config.Job)
		stream, err := n.open(ctx, network, address, hello{Purpose: why}, patience)
		refusal, refused := errors.AsType[*Refusal](err)
		switch {
		case err == nil || at.Spare == 0 || refused && !refusal.stranger:
			return stream, err
		case refused:
			problem = refusal.error // which is not final here
		case problem == nil:
			problem = err
		}
	}
	return nil, problem
}

// claim makes one attempt to join. connected, if not nil, runs before the claim is made.
func (n *Node) claim(ctx context.Context, patience time.Duration, connected func(net.Conn) error) (admission, error) {
	stream, err := n.dialRoot(ctx, toJoin, patience)
	if err != nil {
		return admission{}, err
	}
	defer func() { _ = stream.Close() }()
	if connected != nil {
		if err := connected(stream); err != nil {
			return admission{}, err
		}
	}
	n.mu.Lock()
	n.rootHost = loopback
	if remote, ok := stream.RemoteAddr().(*net.TCPAddr); ok {
		n.rootHost = remote.AddrPort().Addr().Unmap().String()
	}
	c := claim{n.self, slices.Collect(maps.Values(n.renewals))}
	n.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, n.config.Timeout+n.lastChance())
	defer cancel()
	admitted, err := exchange[claim, admission](ctx, stream, c)
	if err != nil {
		return admitted, err
	}
	if admitted.Refusal != "" {
		return admitted, &Refusal{error: errors.New(admitted.Refusal)}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, m := range c.Renewals {
		if n.renewals[m.PE].Epoch == m.Epoch {
			delete(n.renewals, m.PE)
		}
	}
	return admitted, nil
}

func (n *Node) adopt(admitted admission) {
	n.mu.Lock()
	n.self, n.admitter = admitted.Self, admitted.Root.Incarnation
	n.patience, n.orphanAt = n.config.Timeout, time.Now().Add(adoptionTime)
	n.mu.Unlock()
	n.merge(admitted.Self, admitted.Root)
}

func (n *Node) wake() {
	select {
	case n.nudge <- struct{}{}:
	default:
	}
}

// stayJoined claims this PE's number again whenever PE 0 may have lost track of it.
func (n *Node) stayJoined() {
	for n.life.Err() == nil {
		changed := n.Changed()
		root, self := n.Member(0), n.Member(n.config.PE)
		n.mu.Lock()
		due := root.State != Up || root.Incarnation != n.admitter || self.State != Up || len(n.renewals) > 0
		var orphaned <-chan time.Time
		if n.parents == 0 {
			orphaned = time.After(time.Until(n.orphanAt))
		}
		patience := n.patience
		n.mu.Unlock()
		if !due {
			select {
			case <-orphaned:
			case <-changed:
				continue
			case <-n.nudge:
				continue
			case <-n.life.Done():
				return
			}
		}
		n.rejoin(root, patience)
	}
}

func (n *Node) rejoin(root Member, patience time.Duration) {
	admitted, err := n.claim(n.life, patience, nil)
	if err == nil && admitted.Root.Incarnation > admitted.Self.Incarnation && !admitted.Reminded {
		err = n.remind()
	}
	if err == nil {
		n.adopt(admitted)
		return
	}
	if root.State == Up && n.life.Err() == nil {
		n.config.Log.Info("PE 0 is away", "error", err)
		root.State = Down
		n.merge(root)
	}
	n.mu.Lock()
	n.patience = n.lastChance()
	n.mu.Unlock()
	// A large job retries more slowly, so that PE 0 is not swamped when it returns.
	_ = block.For(n.life, 200*time.Millisecond+time.Duration(n.config.NPEs)*time.Millisecond)
}

func (n *Node) remind() error {
	records, _ := n.since(0)
	for start := 0; start < len(records); start += recordsPerMessage {
		end := min(start+recordsPerMessage, len(records))
		if err := tellRoot(n.life, n, toRemind, reminder{records[start:end], end == len(records)}); err != nil {
			return err
		}
	}
	return nil
}

// tellRoot returns when PE 0 has acted on a message.
func tellRoot[T reminder | suspicion](ctx context.Context, n *Node, why purpose, message T) error {
	stream, err := n.dialRoot(ctx, why, n.config.Timeout)
	if err != nil {
		return err
	}
	defer func() { _ = stream.Close() }()
	ctx, cancel := context.WithTimeout(ctx, 2*n.config.Timeout) // it may take one to probe a PE
	defer cancel()
	_, err = exchange[T, rpc.None](ctx, stream, message)
	return err
}
