package heap

import (
	"sync/atomic"

	"golang.org/x/sys/unix"

	"shmemfs/internal/errno"
)

// Kind says what an Op does.
type Kind uint32

// The atomic kinds give the word's old value as their result.
const (
	Fetch       Kind = iota
	Swap             // stores Args[0]
	Add              // adds Args[0], wrapping around
	And              // of Args[0]
	Or               // of Args[0]
	Xor              // of Args[0]
	CompareSwap      // stores Args[0] if the word is Args[1]
	Zero             // clears Args[0] bytes; not atomic
	Post             // appends Args, a Note, to the inbox ring of the PE numbered Offset
)

// Op is work that only a CPU of the memory's host may do. A NIC's atomics are
// not atomic against the CPUs that also map the memory.
type Op struct {
	Kind   Kind
	Width  uint32 // of an atomic's word: 4 or 8 bytes
	Offset int64
	Args   [3]uint64
	Result uint64 // filled in by Apply
}

// OpSize is the length of an encoded Op, which leaves out its Result.
const OpSize = 40

// Encode writes op to the first OpSize bytes of p.
func (op *Op) Encode(p []byte) {
	order.PutUint32(p, uint32(op.Kind))
	order.PutUint32(p[4:], op.Width)
	order.PutUint64(p[8:], uint64(op.Offset))
	for i, arg := range op.Args {
		order.PutUint64(p[16+8*i:], arg)
	}
}

// Decode reads op from the first OpSize bytes of p. Apply checks what it holds.
func (op *Op) Decode(p []byte) {
	op.Kind, op.Width, op.Offset = Kind(order.Uint32(p)), order.Uint32(p[4:]), int64(order.Uint64(p[8:]))
	for i := range op.Args {
		op.Args[i] = order.Uint64(p[16+8*i:])
	}
}

// CheckWord fails unless a word of that width can be at off in a segment of size bytes.
func CheckWord(off int64, width uint32, size int64) error {
	if width != 4 && width != 8 {
		return errno.New(unix.EINVAL, "a word has 4 or 8 bytes, not %d", width)
	}
	if off%int64(width) != 0 {
		return errno.New(unix.EINVAL, "offset %d is not a multiple of the word size, %d", off, width)
	}
	return CheckRange(off, int64(width), size)
}

// Apply runs ops in order and stops at the first that fails.
func (s *Segment) Apply(ops []Op) error {
	if !s.Retain() {
		return ErrStale
	}
	defer s.Release()
	return s.guard(func() error { return s.applyAll(ops) })
}

func (s *Segment) applyAll(ops []Op) error {
	for i := range ops {
		if err := s.apply(&ops[i]); err != nil {
			return err
		}
		if ops[i].Kind != Fetch {
			s.Ring()
		}
	}
	return nil
}

func (s *Segment) apply(op *Op) error {
	switch {
	case op.Kind == Zero:
		return s.zero(op.Offset, int64(op.Args[0]))
	case op.Kind == Post:
		return s.post(op.Offset, op.Args)
	case op.Kind > Post:
		return errno.New(unix.EINVAL, "unknown operation %d", op.Kind)
	}
	if err := CheckWord(op.Offset, op.Width, s.Size()); err != nil {
		return err
	}
	if op.onlyReadsZero() && !s.exists(op.Offset, int64(op.Width)) {
		op.Result = 0
	} else if mem := s.mem[op.Offset:]; op.Width == 4 {
		op.Result = uint64(update[uint32](word[atomic.Uint32](mem), op))
	} else {
		op.Result = update[uint64](word[atomic.Uint64](mem), op)
	}
	return nil
}

// onlyReadsZero reports whether op stores nothing when it finds a word of 0, as it does in a hole.
func (op *Op) onlyReadsZero() bool {
	expected := op.Args[1] << (64 - 8*op.Width)
	return op.Kind == Fetch || op.Kind == CompareSwap && expected != 0
}

type cell[T uint32 | uint64] interface {
	Load() T
	CompareAndSwap(old, next T) bool
}

func update[T uint32 | uint64](c cell[T], op *Op) (old T) {
	for operand := T(op.Args[0]); ; {
		old = c.Load()
		next := operand
		switch op.Kind {
		case Fetch:
			return old
		case Add:
			next = old + operand
		case And:
			next = old & operand
		case Or:
			next = old | operand
		case Xor:
			next = old ^ operand
		case CompareSwap:
			if old != T(op.Args[1]) {
				return old
			}
		}
		if c.CompareAndSwap(old, next) {
			return old
		}
	}
}
