package fs

import (
	"os"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"

	"shmemfs/fs/fuseloop/fusetest"
)

// crowd sends one lookup of ctl from each of that many threads.
func (c *client) crowd(threads int) (lookups []*fusetest.Request) {
	for thread := range threads {
		lookups = append(lookups, fusetest.Send(c.Kernel, fusetest.Lookup, fusetest.From(thread+1, fuse.FUSE_ROOT_ID), cString("ctl")))
	}
	return lookups
}

func TestEveryRacingLookupIsAnsweredEvenIfNoNodeIsUsed(t *testing.T) {
	c := newClient(t)
	nodes := map[uint64]bool{}
	for _, lookup := range c.crowd(200) {
		nodes[fusetest.Result[fuse.EntryOut](lookup).NodeId] = true
	}
	expect(t, "different nodes", len(nodes), 200)
}

func TestRacingLookupsPassOneAtATime(t *testing.T) {
	c := newClient(t)
	race := c.tree.race(node{kind: ctlFile})
	race.mu.Lock()
	race.patience = 2 * fusetest.Patience // so that only the test moves the race on
	race.mu.Unlock()
	answered := func(lookups ...*fusetest.Request) (count int) {
		c.entry("my_pe") // replies are in order, so this comes after any that is due
		for _, lookup := range lookups {
			if lookup.AnsweredWithin(0) {
				count++
			}
		}
		return count
	}
	nodeOf := func(lookup *fusetest.Request) uint64 { return fusetest.Result[fuse.EntryOut](lookup).NodeId }

	lookups := c.crowd(unusedBeforePacing + 3)
	last, held := lookups[unusedBeforePacing-1], lookups[unusedBeforePacing:]
	expect(t, "answered at once", answered(lookups...), unusedBeforePacing)

	c.forget(nodeOf(last))
	expect(t, "the newest follows a node that is forgotten", [2]int{answered(held[2]), answered(held...)}, [2]int{1, 1})
	c.openNode(nodeOf(held[2]), os.O_RDWR)
	expect(t, "the oldest follows a node that is used", [2]int{answered(held[0]), answered(held...)}, [2]int{1, 2})

	c.forget(nodeOf(held[0]))
	expect(t, "answered while the thread is on its way back", answered(held...), 2)
	c.open("ctl", os.O_RDWR)
	c.openNode(nodeOf(held[1]), os.O_RDWR)
	expect(t, "answered once the race is over", answered(c.crowd(5)...), 5)
}
