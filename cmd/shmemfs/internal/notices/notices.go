// Package notices tells every PE of a `run` what has become of the others' commands.
//
// Each PE keeps a log of notices, and sends what is new in it to its neighbours in the job's
// tree, which do the same. So every notice reaches every PE, after all that its author had seen.
// No PE is in charge: when one is lost, its neighbours say so, and the tree closes round the gap.
package notices

import (
	"context"
	"slices"
	"sync"
	"syscall"
	"time"

	"shmemfs/internal/block"
	"shmemfs/internal/errno"
	"shmemfs/job/peer"
	"shmemfs/keyxchg"
	"shmemfs/keyxchg/rpc"
)

// Kind is what a notice says of its PE.
type Kind string

// Each attempt at the command has Ended from every PE. Before a restart, Stopped and then Cleared follow.
const (
	Ended     Kind = "ended"     // its command has ended
	Stopped   Kind = "stopped"   // its processes are gone, and their writes have landed
	Cleared   Kind = "cleared"   // it is ready for the next attempt
	Signalled Kind = "signalled" // it was sent a signal that should end the job
	Lost      Kind = "lost"      // its daemon has died or is silent
)

// Subject is what a notice is about. Only the first notice of each subject counts.
type Subject struct {
	Kind    Kind
	PE      int
	Attempt int `json:",omitempty"` // counted from 0; always 0 for Signalled and Lost
}

// Notice is one piece of news.
type Notice struct {
	Subject
	Status int            `json:",omitempty"` // an exit status; not 0 for a failure
	Signal syscall.Signal `json:",omitempty"` // that killed the command, or that the PE was sent
	Final  bool           `json:",omitempty"` // there must be no restart

	// These put failures in order. Later says that the PE had already heard of another failure.
	Later bool  `json:",omitempty"`
	Time  int64 `json:",omitempty"` // in microseconds since 1970
}

const deliver rpc.Method[[]Notice, rpc.None] = "notices"

const (
	mostInMessage = 4096
	// retryFor is how long a neighbour is tried again before it counts as lost. A call to a
	// silent one takes the job's whole timeout to fail, so this matters for broken connections.
	retryFor   = 2 * time.Second
	probeEvery = time.Second
)

var errGivenUp = errno.New(syscall.ESTALE, "the other PEs have given this one up for lost")

// Log is one PE's copy of the notices. It is safe for concurrent use.
type Log struct {
	net *peer.Network

	mu       sync.Mutex
	notices  []Notice
	sources  []int // the PE that each notice came from, which need not be sent it
	known    map[Subject]bool
	lost     map[int]bool
	changed  chan struct{}
	senders  map[int]bool // the neighbours for which a goroutine is sending
	probing  bool
	finished bool
	sending  sync.WaitGroup
}

// New makes a log that takes notices from other PEs. It must come before the network's Join.
func New(net *peer.Network) *Log {
	l := &Log{net: net, known: map[Subject]bool{}, lost: map[int]bool{}, changed: make(chan struct{}), senders: map[int]bool{}}
	peer.Handle(net, deliver, l.receive)
	return l
}

// Start begins to send notices, once every PE has joined.
func (l *Log) Start() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.senders[l.net.PE()] = true // this marks the log as started
	l.startSendersLocked()
}

// Post adds a notice of this PE's own.
func (l *Log) Post(n Notice) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.probing = true
	l.addLocked(l.net.PE(), n)
}

// After returns the notices that follow the first count, and a channel that is closed when there may be more.
func (l *Log) After(count int) ([]Notice, <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clip(l.notices[count:]), l.changed
}

// Finish returns when each neighbour has every notice, or cannot be reached. A PE calls it before it
// leaves, so that its neighbours know that the job is over and do not take it for lost.
func (l *Log) Finish(ctx context.Context) {
	l.mu.Lock()
	l.finished = true
	l.wakeLocked()
	l.mu.Unlock()
	done := make(chan struct{})
	go func() {
		l.sending.Wait()
		close(done)
	}()
	_ = block.Until(ctx, done)
}

func (l *Log) wakeLocked() {
	close(l.changed)
	l.changed = make(chan struct{})
}

func (l *Log) receive(ctx context.Context, notices []Notice) (none rpc.None, _ error) {
	for _, n := range notices {
		if err := l.net.CheckPE(n.PE); err != nil {
			return none, err
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.lost[peer.Caller(ctx)] { // it was cut off, so it may say that all the others are lost
		return none, errGivenUp
	}
	l.addLocked(peer.Caller(ctx), notices...)
	return none, nil
}

func (l *Log) addLocked(source int, notices ...Notice) {
	count, losses := len(l.notices), len(l.lost)
	for _, n := range notices {
		if l.known[n.Subject] {
			continue
		}
		l.known[n.Subject] = true
		l.notices, l.sources = append(l.notices, n), append(l.sources, source)
		if n.Kind == Lost && n.PE != l.net.PE() {
			l.lost[n.PE], l.probing = true, true
		}
	}
	if len(l.lost) > losses {
		l.startSendersLocked()
	}
	if len(l.notices) > count {
		l.wakeLocked()
	}
}

// neighbours returns the PEs next to me in the job's tree, once those that are lost have been taken out of it.
// A PE hangs below its nearest ancestor that is not lost. If it has none, it hangs below the lowest PE that is not lost.
func neighbours(me, npes int, lost map[int]bool) (found []int) {
	root := 0
	for lost[root] {
		root++
	}
	for pe := root + 1; pe < npes; pe++ {
		parent := keyxchg.Parent(pe)
		for parent > 0 && lost[parent] {
			parent = keyxchg.Parent(parent)
		}
		if lost[parent] {
			parent = root
		}
		if pe == me {
			found = append(found, parent)
		} else if parent == me && !lost[pe] {
			found = append(found, pe)
		}
	}
	return found
}

func (l *Log) startSendersLocked() {
	if len(l.senders) == 0 || l.finished {
		return
	}
	for _, pe := range neighbours(l.net.PE(), l.net.NPEs(), l.lost) {
		if !l.senders[pe] {
			l.senders[pe] = true
			l.sending.Add(1)
			l.net.Go(func() {
				defer l.sending.Done()
				l.keepInformed(pe)
			})
		}
	}
}

// keepInformed sends a neighbour each new notice, until that is lost or this PE has finished.
func (l *Log) keepInformed(pe int) {
	for sent, probeDue := 0, false; l.net.Life().Err() == nil; {
		rosterChanged := l.net.Changed()
		l.mu.Lock()
		var news []Notice
		for ; sent < len(l.notices) && len(news) < mostInMessage; sent++ {
			if l.sources[sent] != pe {
				news = append(news, l.notices[sent])
			}
		}
		changed, probing, over := l.changed, l.probing, l.lost[pe] || l.finished && len(news) == 0
		l.mu.Unlock()
		if over {
			return
		}
		mustSend := len(news) > 0 || probeDue
		probeDue = false
		if l.net.Member(pe).State == keyxchg.Down || mustSend && !l.send(pe, news) {
			l.giveUp(pe)
			return
		} else if mustSend {
			continue
		}
		// The roster may not notice a second loss. So a PE that waits for the others checks on its neighbours itself.
		var probe <-chan time.Time
		if probing {
			probe = time.After(probeEvery)
		}
		select {
		case <-probe:
			probeDue = true
		case <-changed:
		case <-rosterChanged:
		case <-l.net.Life().Done():
		}
	}
}

// send reports whether the neighbour took the notices.
func (l *Log) send(pe int, news []Notice) bool {
	start := time.Now()
	for tries := 1; ; tries++ {
		_, err := peer.Call(l.net.Life(), l.net, pe, deliver, news)
		if err == nil {
			return true
		}
		l.mu.Lock()
		finished := l.finished
		l.mu.Unlock()
		// Once the job is over the neighbour has probably left, so it gets only a second try.
		hopeless := finished && tries > 1 || time.Since(start) > retryFor || errno.Of(err) == errno.Of(errGivenUp)
		if hopeless || l.net.Member(pe).State == keyxchg.Down || block.For(l.net.Life(), time.Duration(tries)*5*time.Millisecond) != nil {
			return false
		}
	}
}

func (l *Log) giveUp(pe int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.finished && l.net.Life().Err() == nil {
		l.addLocked(l.net.PE(), Notice{Subject: Subject{Kind: Lost, PE: pe}})
	}
}
