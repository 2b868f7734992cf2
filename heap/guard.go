package heap

import (
	"runtime/debug"

	"golang.org/x/sys/unix"

	"shmemfs/internal/errno"
)

// ErrCut is the error for a fault on mapped memory.
var ErrCut = errno.New(unix.EIO, "the memory's backing file was truncated, or its file system is full")

// Guard runs use, and turns a fault on mapped memory into an error. That happens
// when someone truncates a backing file, or its file system is full. It does not
// cover goroutines that use starts. Every method of Segment guards its own accesses.
func Guard(use func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch problem := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = ErrCut
		default:
			panic(problem)
		}
	}()
	return use()
}

// guard runs use, under a Guard if the segment's memory can fault.
func (s *Segment) guard(use func() error) error {
	if s.foreign {
		return Guard(use)
	}
	return use()
}

// Check fails with ERANGE unless every span lies within the segment, and with ErrCut if its
// backing file no longer reaches that far. It lets a caller refuse a transfer before starting it.
func (s *Segment) Check(spans []Span) error {
	if err := CheckSpans(spans, s.Size()); err != nil {
		return err
	}
	return s.probe(spans, func(span Span) int64 { return span.Remote })
}

// probe reads the last byte that the spans cover, if that could fault. start gives a span's offset in s.
func (s *Segment) probe(spans []Span, start func(Span) int64) error {
	if !s.foreign {
		return nil
	}
	end := int64(0)
	for _, span := range spans {
		if span.Len > 0 {
			end = max(end, start(span)+span.Len)
		}
	}
	if end == 0 {
		return nil
	}
	return Guard(func() error {
		s.touch([]Span{{Remote: end - 1, Len: 1}})
		return nil
	})
}
