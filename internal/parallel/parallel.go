// Package parallel runs the pieces of one job side by side.
package parallel

import (
	"cmp"
	"runtime"

	"golang.org/x/sync/errgroup"
)

// mostAtOnce bounds the pieces that run at the same time, and so the PEs that one operation talks to.
const mostAtOnce = 16

// Each runs do for 0 to n-1, several at a time, and returns one of their errors.
// The last piece runs in the caller's goroutine, so a single piece wakes no thread.
func Each(n int, do func(i int) error) error {
	if n <= 1 {
		return InOrder(n, do)
	}
	var group errgroup.Group
	group.SetLimit(mostAtOnce)
	for i := range n - 1 {
		group.Go(func() error { return do(i) })
	}
	return cmp.Or(do(n-1), group.Wait())
}

// InOrder is Each for pieces that are too small to be worth a goroutine. It stops at the first error.
func InOrder(n int, do func(i int) error) error {
	for i := range n {
		if err := do(i); err != nil {
			return err
		}
	}
	return nil
}

// Streams is how many cores should share the copying and encrypting of one long transfer.
var Streams = min(max(runtime.NumCPU()/2, 1), 4)

// Stripes cuts length bytes into pieces of at most size bytes, and deals them out in turn
// to that many workers. With two workers, one gets pieces 0, 2, 4 and the other 1, 3, 5.
func Stripes(workers int, length, size int64, do func(off, n int64) error) error {
	workers = int(min(int64(workers), (length+size-1)/size))
	return Each(workers, func(worker int) error {
		for off := int64(worker) * size; off < length; off += int64(workers) * size {
			if err := do(off, min(size, length-off)); err != nil {
				return err
			}
		}
		return nil
	})
}
