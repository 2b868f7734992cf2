package state

import (
	"context"

	"shmemfs/job/peer"
)

// AllocTellingOnly runs an allocation on PE 0 up to where only one PE has been told to commit it.
func (k *Catalogue) AllocTellingOnly(ctx context.Context, pe int, name string) (peer.Ref, error) {
	c := change{Kind: allocating, Stamp: k.net.Tick(), ID: newID(), Name: []byte(name), Size: 8}
	_, err := k.prepare(ctx, c)
	if err == nil {
		_, err = peer.Call(ctx, k.net, pe, finishChange, verdict{c.Stamp, true, c.ID})
	}
	return peer.Ref{ID: c.ID}, err
}
