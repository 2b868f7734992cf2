package ctl

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"shmemfs/config/units"
	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/job"
	"shmemfs/job/rma"
	"shmemfs/job/state"
)

// fields reads a line's fields in order. Its first error sticks and names the field.
type fields struct {
	ctx     context.Context // of the write, since finding a name may have to wait
	job     *job.Job
	dir     string // the mount point, which paths may start with
	verb    string
	usage   string
	rest    []string
	options options
	err     error

	// meaning is what was read, spelled one way, so that members can compare collectives.
	meaning    []string
	collective bool
}

// options are the KEY=VALUE fields, which may stand anywhere after the verb.
type options struct {
	word, pes, timeout string
}

// split drops a comment and sets the options aside.
func (f *fields) split(line string) {
	f.rest = f.rest[:0]
	for field := range strings.FieldsSeq(strings.TrimPrefix(line, "\uFEFF")) {
		if field[0] == '#' {
			break
		}
		key, value, _ := strings.Cut(field, "=")
		var option *string
		if len(key) < len(field) && f.verb != "" {
			switch strings.ToLower(key) {
			case "type":
				option = &f.options.word
			case "pes":
				option = &f.options.pes
			case "timeout":
				option = &f.options.timeout
			}
		}
		switch {
		case f.verb == "":
			f.verb = strings.ToLower(field)
		case option == nil:
			f.rest = append(f.rest, field)
		case *option != "" || value == "":
			f.fail(key, errno.New(syscall.EINVAL, "give it one value, once"))
		default:
			*option = strings.ToLower(value)
		}
	}
}

func (f *fields) fail(name string, err error) {
	if f.err == nil && err != nil {
		f.err = fmt.Errorf("%s: %w", name, err)
	}
}

func (f *fields) invalid(name, format string, args ...any) {
	f.fail(name, errno.New(syscall.EINVAL, format, args...))
}

func (f *fields) next(name string) string {
	if len(f.rest) == 0 {
		f.invalid(name, "it is missing; the line is `%s %s`", f.verb, f.usage)
		return ""
	}
	field := f.rest[0]
	f.rest = f.rest[1:]
	return field
}

func (f *fields) mean(text string) {
	if f.collective {
		f.meaning = append(f.meaning, text)
	}
}

func (f *fields) keyword(name string) string {
	word := strings.ToLower(f.next(name))
	f.mean(word)
	return word
}

func (f *fields) number(name string) int64 {
	n, err := units.ParseSize(f.next(name))
	f.fail(name, err)
	if f.collective {
		f.mean(strconv.FormatInt(n, 10))
	}
	return n
}

func (f *fields) rowCount() int64 {
	count := f.number("COUNT")
	if count > rma.MostRows {
		f.fail("COUNT", errno.New(syscall.ERANGE, "%d is over the limit of %d rows in one line", count, rma.MostRows))
	}
	return count
}

// file reads pe/K/NAME or self/NAME; a table may also be pe/*/NAME.
func (f *fields) file(name string, isTable bool) rma.File {
	path := f.next(name)
	if inside, ok := strings.CutPrefix(path, f.dir); ok && strings.HasPrefix(inside, "/") {
		path = inside[1:]
	}
	path = strings.TrimPrefix(path, "./")
	pe := f.job.Peers.PE()
	segmentName, ok := strings.CutPrefix(path, "self/")
	if inPE, isPE := strings.CutPrefix(path, "pe/"); isPE {
		var number string
		var err error
		number, segmentName, ok = strings.Cut(inPE, "/")
		if isTable && number == "*" {
			pe = rma.EveryPE
		} else if pe, err = strconv.Atoi(number); err != nil {
			ok = false
		} else {
			f.fail(name, f.job.Peers.CheckPE(pe))
		}
	}
	if !ok {
		f.invalid(name, "%q is not pe/K/NAME or self/NAME", path)
	} else if f.collective && pe != f.job.Peers.PE() {
		f.invalid(name, "a collective takes self/NAME, not %q", path)
	}
	var segment *state.Segment
	if f.err == nil {
		var err error
		segment, err = f.job.Catalogue.FindPart(f.ctx, segmentName)
		f.fail(name, err)
	}
	if segment == nil {
		f.fail(name, errno.New(syscall.ENOENT, "there is no segment %q", segmentName))
	}
	if f.collective {
		f.mean("self/" + segmentName)
	}
	return f.job.RMA.File(pe, segment)
}

// place is a file and an offset, with the name of the offset's field.
type place struct {
	rma.Place
	field string
}

func (f *fields) place(file, offset string) place {
	return place{rma.Place{File: f.file(file, false), Offset: f.number(offset)}, offset}
}

// fits checks that count rows of size bytes, stride apart, start at p.
func (f *fields) fits(p place, count, size, stride int64) {
	if f.err != nil {
		return
	}
	if span := rma.Span(count, size, stride); span < 0 {
		f.fail(p.field, errno.New(syscall.ERANGE, "%d rows of %d bytes, %d apart, overflow any segment", count, size, stride))
	} else {
		f.fail(p.field, heap.CheckRange(p.Offset, span, p.Size()))
	}
}

// word is the type of an atomic's operand.
type word struct {
	width  uint32
	signed bool
}

func (w word) format(value uint64) string {
	switch {
	case !w.signed:
		return strconv.FormatUint(value, 10)
	case w.width == 4:
		return strconv.Itoa(int(int32(value)))
	}
	return strconv.FormatInt(int64(value), 10)
}

// word reads FILE and OFF, and the type option.
func (f *fields) word() (place, word) {
	w := word{8, true}
	switch f.options.word {
	case "", "i64":
	case "u64":
		w = word{8, false}
	case "i32":
		w = word{4, true}
	case "u32":
		w = word{4, false}
	default:
		f.invalid("type", "%q is not one of i32, i64, u32 and u64", f.options.word)
	}
	f.options.word = ""
	at := f.place("FILE", "OFF")
	if f.err == nil {
		f.fail("OFF", heap.CheckWord(at.Offset, w.width, at.Size()))
	}
	return at, w
}

// value reads a number that fits the word. Hexadecimal gives the bits, whatever the sign.
func (f *fields) value(name string, w word) uint64 {
	text := f.next(name)
	digits, negative := strings.CutPrefix(strings.TrimPrefix(text, "+"), "-")
	base, bits := 10, int(8*w.width)
	if len(digits) > 2 && strings.EqualFold(digits[:2], "0x") {
		digits, base = digits[2:], 16
	}
	n, err := strconv.ParseUint(digits, base, bits)
	half := uint64(1) << (bits - 1)
	subtracts := strings.HasSuffix(f.verb, "add")
	if err != nil || negative && (n > half || n > 0 && !w.signed && !subtracts) || !negative && w.signed && base == 10 && n >= half {
		f.invalid(name, "%q is not an integer that fits in %s%d", text, map[bool]string{true: "i", false: "u"}[w.signed], bits)
	}
	if negative {
		return -n
	}
	return n
}

// members reads a list such as 0-3,8. It gives nil for every PE.
func (f *fields) members(list string) []int {
	if list == "" {
		return nil
	}
	set := map[int]bool{}
	for item := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.Atoi(from)
		last, lastErr := strconv.Atoi(to)
		if firstErr != nil || lastErr != nil || first > last {
			f.invalid("pes", "%q is not `leaders` or a list such as 0-3,8", list)
		}
		f.fail("pes", f.job.Peers.CheckPE(last))
		for pe := first; f.err == nil && pe <= last; pe++ {
			set[pe] = true
		}
	}
	return slices.Sorted(maps.Keys(set))
}

const noTimeout time.Duration = -1

func (f *fields) timeout() time.Duration {
	if f.options.timeout == "" {
		return noTimeout
	}
	d, err := units.ParseDuration(f.options.timeout)
	f.fail("timeout", err)
	return d
}

// end fails if anything was left unread.
func (f *fields) end() {
	switch {
	case len(f.rest) > 0:
		f.invalid(strconv.Quote(f.rest[0]), "it is one field too many; the line is `%s %s`", f.verb, f.usage)
	case f.options.word != "":
		f.invalid("type", "it is for atomics and wait")
	case f.options.pes != "":
		f.invalid("pes", "it is for collectives")
	}
}
