package group

import (
	"context"
	"errors"
	"sync"
	"time"

	"shmemfs/internal/block"
	"shmemfs/job/state/machine"
	"shmemfs/job/state/replica"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// A PE 0 that finds the rendezvous free cannot know whether it is the first. So it founds
// a job, but that has no names until more than half of the PEs have joined it. Meanwhile
// the survivors of an older job, which miss their PE 0, announce that job at the
// rendezvous again and again. A job that has not started gives way to them.

// announcement describes the sender's job.
type announcement struct {
	Founding     uint64
	Started      bool
	Member       keyxchg.Member // through which it can be joined
	Group, Index uint64
	Stalled      bool
	Snapshot     []byte `json:",omitempty"` // for a stalled PE of the same job that is behind
}

const (
	announceEvery = 100 * time.Millisecond
	// recheckAfter is how long an announcer trusts a listener that is of its own job and stays connected.
	recheckAfter = 2 * time.Second
)

// keepRendezvous has a member of the job listen at the rendezvous, or announce the job there.
func (g *Group) keepRendezvous() {
	life := g.net.Life()
	var announcers sync.WaitGroup
	defer announcers.Wait()
	for _, host := range g.node.Rendezvous().Hosts() {
		announcers.Go(func() { g.keepAnnouncing(host) })
	}
	for seen := -1; ; {
		changed, lost := g.net.Changed(), 0
		// This sum changes whenever a PE goes down, which is when the rendezvous may fall free.
		for pe := range g.net.NPEs() {
			if m := g.net.Member(pe); m.State == keyxchg.Down {
				lost += int(m.Epoch)
			}
		}
		if g.node.Stalled() {
			lost++
		}
		if lost != seen && !g.node.TakeRendezvous(life) {
			return
		}
		seen = lost
		if block.Until(life, changed) != nil {
			return
		}
	}
}

func (g *Group) keepAnnouncing(host string) {
	life := g.net.Life()
	for life.Err() == nil {
		changed := g.net.Changed()
		var votes, member bool
		g.mu.Lock()
		if r := g.replica; r != nil && !r.Replaced() {
			votes, member = r.State().IsVoter(r.ID()), true
		}
		g.mu.Unlock()
		switch {
		case votes && (g.net.Member(0).State != keyxchg.Up || g.node.Stalled()):
			g.announceAt(host)
			_ = block.For(life, announceEvery)
		case member && g.node.Stalled(): // There may be many of these, which must not swamp a new PE 0.
			g.announceAt(host)
			_ = block.For(life, announceEvery+time.Duration(g.net.NPEs())*time.Millisecond)
		case g.net.Member(0).State != keyxchg.Up: // It may be made a voter, which the roster does not show.
			_ = block.For(life, recheckAfter)
		default:
			_ = block.Until(life, changed)
		}
	}
}

func (g *Group) announcement() (a announcement, member bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.replica == nil || g.replica.Replaced() {
		return a, false
	}
	state := g.replica.State()
	return announcement{Founding: state.Founding, Started: state.Started, Member: g.node.Self(), Group: state.Group, Index: state.Index, Stalled: g.stalled}, true
}

func (g *Group) announceAt(host string) {
	ctx, cancel := context.WithTimeout(g.net.Life(), recheckAfter)
	defer cancel()
	stream, err := g.node.MeetAt(ctx, host, toAnnounce, recheckAfter)
	if err != nil {
		return
	}
	defer func() { _ = stream.Close() }()
	mine, member := g.announcement()
	if !member {
		return
	}
	theirs, err := keyxchg.Exchange[announcement, announcement](ctx, stream, mine)
	switch {
	case err != nil || theirs.Founding == 0:
		return
	case theirs.Founding == mine.Founding && theirs.Snapshot != nil:
		g.input(func(r *replica.Node) { r.Restore(theirs.Snapshot) })
	case theirs.Founding != mine.Founding && !theirs.Started:
		return // That job gives way.
	case theirs.Founding != mine.Founding:
		g.giveWay(theirs)
	}
	context.AfterFunc(ctx, func() { _ = stream.Close() })
	_, _ = stream.Read(make([]byte, 1)) // That returns at once if the listener exits.
}

func (g *Group) answerAnnouncement(ctx context.Context, _ keyxchg.Caller, stream *keyxchg.Stream) {
	defer func() { _ = stream.Close() }()
	_ = stream.SetDeadline(time.Now().Add(2 * recheckAfter))
	theirs, err := rpc.Receive[announcement](stream)
	if err != nil {
		return
	}
	mine, _ := g.announcement()
	switch {
	case theirs.Founding != mine.Founding:
		g.giveWay(theirs)
	case theirs.Stalled && (theirs.Group < mine.Group || theirs.Index < mine.Index):
		g.View(func(state *machine.State) { mine.Snapshot = state.Snapshot() })
	}
	if rpc.Send(stream, mine) == nil && ctx.Err() == nil {
		_, _ = stream.Read(make([]byte, 1))
	}
}

// giveWay leaves a job that has not started for an older one, and tells its other members to.
func (g *Group) giveWay(older announcement) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.replica == nil:
		if g.older != nil {
			g.older, g.olderHeard = &older.Member, time.Now()
		}
		return
	case g.started:
		if older.Started && !g.warnedOfTwin {
			g.warnedOfTwin = true
			g.net.Log().Error("two jobs have this name, since most PEs restarted while the rest could not be reached: unmount one", "other_host", older.Member.Host)
		}
		return
	}
	for _, m := range g.replica.State().Members {
		if m.State == keyxchg.Up && m.PE != g.net.PE() {
			g.net.Go(func() { g.passOn(older, m.Member) })
		}
	}
	for _, l := range g.links {
		g.dropLinkLocked(l)
	}
	for ticket, then := range g.waiting {
		then(replica.Outcome{Ticket: ticket, Err: errNotJoined})
	}
	clear(g.waiting)
	absent := make([]keyxchg.Member, g.net.NPEs())
	for pe := range absent {
		absent[pe] = keyxchg.Member{PE: pe, State: keyxchg.Absent}
	}
	g.replica, g.older, g.olderHeard, g.stalled = nil, &older.Member, time.Now(), false
	g.node.Publish(false, absent...)
	g.announceProgressLocked()
	g.net.Go(g.joinOlder)
}

func (g *Group) passOn(older announcement, to keyxchg.Member) {
	ctx, cancel := context.WithTimeout(g.net.Life(), g.net.Timeout())
	defer cancel()
	if stream, err := g.reach(ctx, to, toAnnounce, keyxchg.Topic{}, g.net.Timeout()); err == nil {
		// If this is lost, the PE finds its PE 0 missing, and learns of the older job at the rendezvous.
		_, _ = keyxchg.Exchange[announcement, announcement](ctx, stream, older)
		_ = stream.Close()
	}
}

// joinOlder keeps trying even when it is refused, since this PE's mount has long returned.
func (g *Group) joinOlder() {
	life := g.net.Life()
	for {
		g.mu.Lock()
		through, heard := *g.older, g.olderHeard
		g.mu.Unlock()
		stream, err := g.reach(life, through, toJoin, keyxchg.Topic{}, g.net.Timeout())
		if g.net.PE() == 0 && keyxchg.HasExited(err) && time.Since(heard) > recheckAfter {
			g.found() // That job was ending. If it has survivors after all, they announce it again.
			return
		}
		if err != nil {
			stream, err = g.node.Meet(life, toJoin, g.net.Timeout())
		}
		if err == nil {
			err = g.claim(life, stream)
		}
		if err == nil {
			g.net.Log().Info("rejoined the job that was running")
			return
		}
		pause := announceEvery
		if _, refused := errors.AsType[*keyxchg.Refusal](err); refused {
			g.noteRefusal(err)
			pause = recheckAfter
		}
		if block.For(life, pause) != nil {
			return
		}
	}
}

func (g *Group) noteRefusal(err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.refusal == nil {
		g.net.Log().Error("cannot rejoin the job that is running", "error", err)
	}
	g.refusal = err
	g.announceProgressLocked()
}
