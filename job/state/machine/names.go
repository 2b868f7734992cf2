package machine

import (
	"encoding/base64"
	"strings"
	"syscall"
	"unicode"

	"shmemfs/internal/errno"
)

// HeapName is the segment that every job starts with. It never changes, so it is not in the state.
const HeapName = "heap"

// Limits of the catalogue.
const (
	LongestName  = 255
	MostSegments = 16384 // with the heap
)

// Name is any bytes. It is encoded in base64, because JSON would force a string into UTF-8.
type Name string

// MarshalText implements encoding.TextMarshaler.
func (n Name) MarshalText() ([]byte, error) {
	return base64.StdEncoding.AppendEncode(nil, []byte(n)), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (n *Name) UnmarshalText(text []byte) error {
	name, err := base64.StdEncoding.AppendDecode(nil, text)
	*n = Name(name)
	return err
}

// Segment is an entry of the catalogue.
type Segment struct {
	ID       uint64
	Name     Name
	Size     int64
	Reserved int64 // what it may grow to without asking for memory
	Sealed   bool  // its size is final
}

// Kind says what a change does.
type Kind string

// The kinds of change.
const (
	Alloc   Kind = "alloc"   // makes a segment of Size bytes, or keeps one that has that size
	Create  Kind = "create"  // makes an empty segment that may grow; with Reuse, keeps one that exists
	Replace Kind = "replace" // makes an empty segment that may grow, in place of any other
	Grow    Kind = "grow"    // takes segment ID from From bytes to Size
	Nothing Kind = "nothing" // only takes a place in the order of changes
	Remove  Kind = "remove"
	Rename  Kind = "rename" // with Reuse, in place of any segment named To
)

// Change is one change to the names.
type Change struct {
	Kind  Kind
	Name  Name  `json:",omitempty"`
	To    Name  `json:",omitempty"`
	Size  int64 `json:",omitempty"`
	Reuse bool  `json:",omitempty"`
	// ID is the segment that is meant. Unless it is 0, the change fails if another has the name.
	ID uint64 `json:",omitempty"`

	// These are for Grow.
	From    int64 `json:",omitempty"`
	Reserve int64 `json:",omitempty"`
	Seal    bool  `json:",omitempty"`
}

// Result is how a change ended.
type Result struct {
	ID      uint64        `json:",omitempty"` // of the segment that it made or kept
	Existed bool          `json:",omitempty"`
	Errno   syscall.Errno `json:",omitempty"`
	Message string        `json:",omitempty"`
}

// Err is nil if the change was made.
func (r Result) Err() error {
	if r.Errno == 0 {
		return nil
	}
	return &errno.Error{Code: r.Errno, Message: r.Message}
}

// Batch is the changes that one member has gathered while its last batch was on its way.
// The member numbers its batches, so one that reaches the log twice is applied once.
type Batch struct {
	From    int64
	Number  uint64
	Changes []Change
}

// LongestBatch bounds the changes in a batch.
const LongestBatch = 64

// Session is a member's last batch. It is part of the state so that a member learns the
// results even if it catches up from a snapshot.
type Session struct {
	Number  uint64
	Index   uint64 // at which it was applied
	Results []Result
}

// Lookup finds a segment by name.
func (s *State) Lookup(name Name) (Segment, bool) {
	segment, found := s.Segments[s.byName[name]]
	return segment, found
}

// CheckName fails unless a segment may have that name.
func CheckName(name string) error {
	switch {
	case len(name) > LongestName:
		return errno.New(syscall.ENAMETOOLONG, "NAME has %d bytes, and the limit is %d", len(name), LongestName)
	case name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") || strings.ContainsFunc(name, unicode.IsSpace):
		return errno.New(syscall.EINVAL, "NAME %q must be a file name with no white space", name)
	}
	return nil
}

// Check finds what is wrong with a change whatever the catalogue holds.
func (c Change) Check() error {
	if least := min(c.Size, c.Reserve); least < 0 {
		return errno.New(syscall.EINVAL, "SIZE: %d is negative", least)
	}
	if c.Kind == Grow || c.Kind == Nothing {
		return nil
	}
	names := []Name{c.Name}
	if c.Kind == Rename {
		names = append(names, c.To)
	}
	for _, name := range names {
		if err := CheckName(string(name)); err != nil {
			return err
		}
		if name == HeapName {
			return errno.New(syscall.EPERM, "%s cannot be replaced, renamed or removed", HeapName)
		}
	}
	return nil
}

// SegmentIndex is the index of the log entry that made a segment. The rest of an ID is
// the change's place in its batch.
func SegmentIndex(id uint64) uint64 { return id / LongestBatch }

func (s *State) applyBatch(b Batch) {
	session := Session{Number: b.Number, Index: s.Index}
	for i, c := range b.Changes[:min(len(b.Changes), LongestBatch)] {
		result, err := s.change(c, s.Index*LongestBatch+uint64(i))
		if err != nil {
			result = Result{Errno: errno.Of(err), Message: err.Error()}
		}
		session.Results = append(session.Results, result)
	}
	s.Sessions[s.byIncarnation[b.From]] = session
}

// change makes one change, or none if it fails. A segment that it makes gets newID.
func (s *State) change(c Change, newID uint64) (Result, error) {
	if err := c.Check(); err != nil {
		return Result{}, err
	}
	old, exists := s.Lookup(c.Name)
	kept := Result{ID: old.ID, Existed: true}
	if c.Kind != Grow && c.ID != 0 && c.ID != old.ID {
		return Result{}, errStale
	}
	switch c.Kind {
	case Alloc:
		switch {
		case !exists:
			return s.add(Segment{ID: newID, Name: c.Name, Size: c.Size, Reserved: c.Size, Sealed: true})
		case old.Size == c.Size:
			return kept, nil
		case old.Size > 0 || old.Sealed:
			return Result{}, SizeError(string(c.Name), old.Size, c.Size)
		}
		// An empty one may be another PE's `truncate`, caught between open and ftruncate.
		return s.grow(Change{ID: old.ID, Size: c.Size})
	case Create, Replace:
		switch {
		case exists && c.Kind == Replace:
			s.remove(old)
		case exists && c.Reuse:
			return kept, nil
		case exists:
			return Result{}, ExistsError(string(c.Name))
		}
		return s.add(Segment{ID: newID, Name: c.Name})
	case Nothing:
		return Result{}, nil
	case Grow:
		return s.grow(c)
	case Remove, Rename:
		if !exists {
			return Result{}, errno.New(syscall.ENOENT, "NAME: there is no segment %q", c.Name)
		}
		if c.Kind == Rename {
			return kept, s.rename(old, c)
		}
		s.remove(old)
		return kept, nil
	}
	return Result{}, errno.New(syscall.EINVAL, "unknown change %q", c.Kind)
}

var errStale = errno.New(syscall.ESTALE, "the segment was removed or replaced")

// ExistsError is the error for a name that is taken.
func ExistsError(name string) error { return errno.New(syscall.EEXIST, "segment %q exists", name) }

// SizeError is the error for allocating a segment that has another size.
func SizeError(name string, has, wanted int64) error {
	return errno.New(syscall.EEXIST, "SIZE: segment %q exists with %d bytes, not %d: free it first", name, has, wanted)
}

func (s *State) add(segment Segment) (Result, error) {
	if len(s.Segments)+1 >= MostSegments {
		return Result{}, errno.New(syscall.ENOSPC, "a job can have at most %d segments", MostSegments)
	}
	if err := s.CheckRoom(segment.Reserved); err != nil {
		return Result{}, err
	}
	s.put(segment)
	return Result{ID: segment.ID}, nil
}

func (s *State) grow(c Change) (Result, error) {
	old, exists := s.Segments[c.ID]
	switch {
	case !exists:
		return Result{}, errStale
	case old.Size != c.Size && (old.Size != c.From || c.Size < c.From || old.Sealed):
		return Result{}, errno.New(syscall.EEXIST, "another PE gave the segment %d bytes, not %d", old.Size, c.Size)
	}
	grown := Segment{ID: old.ID, Name: old.Name, Size: c.Size, Reserved: max(old.Reserved, c.Reserve, c.Size), Sealed: old.Sealed || c.Seal}
	if grown.Sealed {
		grown.Reserved = grown.Size
	}
	if err := s.CheckRoom(grown.Reserved - old.Reserved); err != nil {
		return Result{}, err
	}
	s.remove(old)
	s.put(grown)
	return Result{ID: old.ID, Existed: true}, nil
}

func (s *State) rename(segment Segment, c Change) error {
	if other, taken := s.Lookup(c.To); taken && !c.Reuse {
		return ExistsError(string(c.To))
	} else if taken && other.ID != segment.ID {
		s.remove(other)
	}
	s.remove(segment)
	segment.Name = c.To
	s.put(segment)
	return nil
}

// CheckRoom fails with ENOSPC unless every PE that is up has room for that many more bytes.
func (s *State) CheckRoom(need int64) error {
	room := s.Room()
	if free := max(room.Bytes-s.reserved, 0); need > free {
		m := s.Members[room.PE]
		return errno.New(syscall.ENOSPC, "SIZE: PE %d needs %d more bytes and has room for %d: %s has %d bytes for %d PEs",
			m.PE, need, free, m.BudgetOf, m.Budget, room.Sharers)
	}
	return nil
}

func (s *State) put(segment Segment) {
	s.Segments[segment.ID], s.byName[segment.Name] = segment, segment.ID
	s.reserved += segment.Reserved
	s.touched.Segments = append(s.touched.Segments, segment.ID)
}

func (s *State) remove(segment Segment) {
	delete(s.Segments, segment.ID)
	delete(s.byName, segment.Name)
	s.reserved -= segment.Reserved
	s.touched.Segments = append(s.touched.Segments, segment.ID)
}
