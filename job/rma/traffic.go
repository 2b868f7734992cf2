package rma

import (
	"sync/atomic"
	"time"
)

// activity is a kind of operation on a PE's memory.
type activity int

const (
	getting activity = iota
	putting
	applying
	activities
)

// traffic counts what this PE has done to one PE's memory.
type traffic [activities]struct{ operations, bytes, nanoseconds atomic.Int64 }

var started = time.Now()

func clock() time.Duration { return time.Since(started) }

func (f File) count(way activity, bytes int64, took time.Duration) {
	tally := &f.engine.traffic[f.PE][way]
	tally.operations.Add(1)
	tally.bytes.Add(bytes)
	tally.nanoseconds.Add(int64(took))
}

// Tally totals one kind of operation since the mount began.
type Tally struct {
	Count   int64   `json:"count"`
	Bytes   int64   `json:"bytes"`
	Seconds float64 `json:"seconds"`
}

// Traffic is what this PE has done to one PE's memory.
type Traffic struct {
	Gets    Tally `json:"gets"`
	Puts    Tally `json:"puts"`
	Atomics Tally `json:"atomics"`
}

// Traffic totals this PE's operations on a PE's memory.
func (e *Engine) Traffic(pe int) Traffic {
	t := &e.traffic[pe]
	return Traffic{t.tally(getting), t.tally(putting), t.tally(applying)}
}

func (t *traffic) tally(way activity) Tally {
	return Tally{t[way].operations.Load(), t[way].bytes.Load(), time.Duration(t[way].nanoseconds.Load()).Seconds()}
}
