package ctl

import (
	"context"
	"maps"
	"slices"
	"strings"
	"syscall"
	"time"

	"shmemfs/heap"
	"shmemfs/internal/errno"
	"shmemfs/internal/interrupt"
	"shmemfs/job/collective"
	"shmemfs/job/rma"
)

// command is a line that has been checked. Atomics and plain copies are data, so
// that neighbours can travel together; anything else has a run or a collective.
type command struct {
	timeout time.Duration
	target  rma.File // what it changes, if that is one file

	op      heap.Op
	word    word // with a width if this is an atomic
	replies bool

	source rma.File // with a segment if this is a plain copy
	span   heap.Span

	run        func(context.Context) error
	collective runCollective // is given a call that lacks its line and its members
}

func (c *command) isAlone() bool { return c.run != nil || c.collective != nil }

type verb struct {
	usage string
	parse func(*fields) command
}

var verbs = map[string]verb{
	"alloc":        {"NAME SIZE", alloc},
	"free":         {"NAME", free},
	"set":          {"FILE OFF V", atomic(heap.Swap, false)},
	"add":          {"FILE OFF V", atomic(heap.Add, false)},
	"and":          {"FILE OFF V", atomic(heap.And, false)},
	"or":           {"FILE OFF V", atomic(heap.Or, false)},
	"xor":          {"FILE OFF V", atomic(heap.Xor, false)},
	"fetch":        {"FILE OFF", atomic(heap.Fetch, true)},
	"swap":         {"FILE OFF V", atomic(heap.Swap, true)},
	"fetch_add":    {"FILE OFF V", atomic(heap.Add, true)},
	"fetch_and":    {"FILE OFF V", atomic(heap.And, true)},
	"fetch_or":     {"FILE OFF V", atomic(heap.Or, true)},
	"fetch_xor":    {"FILE OFF V", atomic(heap.Xor, true)},
	"compare_swap": {"FILE OFF EXPECTED V", atomic(heap.CompareSwap, true)},
	"wait":         {"FILE OFF eq|ne|lt|le|gt|ge V", wait},
	"copy":         {"SRC SOFF DST DOFF LEN [COUNT SSTRIDE DSTRIDE]", copyBytes},
	"gather":       {"SRC DST DOFF ROW INDEX IOFF COUNT", gather},
	"scatter":      {"SRC SOFF DST ROW INDEX IOFF COUNT", scatter},
	"barrier":      {"[LABEL]", asCollective(barrier)},
	"reduce":       {"OP TYPE SRC SOFF DST DOFF COUNT", asCollective(reduce)},
	"broadcast":    {"ROOT FILE OFF LEN", asCollective(broadcast)},
	"collect":      {"SRC SOFF DST DOFF LEN", asCollective(blocks(false))},
	"alltoall":     {"SRC SOFF DST DOFF LEN", asCollective(blocks(true))},
}

// Usage lists every kind of line, in order of verb.
func Usage() []string {
	var lines []string
	for _, name := range slices.Sorted(maps.Keys(verbs)) {
		lines = append(lines, name+" "+verbs[name].usage)
	}
	return lines
}

// parse checks a line that has been split and has a verb.
func (f *fields) parse() (command, error) {
	v, ok := verbs[f.verb]
	if !ok {
		return command{}, errno.New(syscall.EINVAL, "there is no such verb; there are %s", strings.Join(slices.Sorted(maps.Keys(verbs)), ", "))
	}
	f.usage = v.usage
	c := v.parse(f)
	c.timeout = f.timeout()
	f.end()
	return c, f.err
}

func alloc(f *fields) command {
	j, name, size := f.job, f.next("NAME"), f.number("SIZE")
	return command{run: func(ctx context.Context) error { return j.Catalogue.Alloc(ctx, name, size) }}
}

func free(f *fields) command {
	j, name := f.job, f.next("NAME")
	return command{run: func(ctx context.Context) error {
		err := j.Catalogue.Free(ctx, name)
		if code := errno.Of(err); code == syscall.ETIMEDOUT || code == syscall.ECANCELED || code == syscall.EHOSTDOWN {
			return rma.MayHaveHappened(err) // sent again, it could remove a newer segment of that name
		}
		return err
	}}
}

func atomic(kind heap.Kind, replies bool) func(*fields) command {
	return func(f *fields) command {
		at, w := f.word()
		op := heap.Op{Kind: kind, Width: w.width, Offset: at.Offset}
		if kind == heap.CompareSwap {
			op.Args[1] = f.value("EXPECTED", w)
		}
		if kind != heap.Fetch {
			op.Args[0] = f.value("V", w)
		}
		return command{target: at.File, op: op, word: w, replies: replies}
	}
}

var comparisons = map[string]rma.Condition{
	"eq": {Equal: true}, "ne": {Less: true, Greater: true},
	"lt": {Less: true}, "le": {Less: true, Equal: true},
	"gt": {Greater: true}, "ge": {Greater: true, Equal: true},
}

func wait(f *fields) command {
	at, w := f.word()
	name := f.keyword("the comparison")
	c, ok := comparisons[name]
	if !ok {
		f.invalid("the comparison", "%q is not one of eq, ne, lt, le, gt and ge", name)
	}
	c.Offset, c.Width, c.Signed, c.Value = at.Offset, w.width, w.signed, f.value("V", w)
	return command{run: func(ctx context.Context) error { return at.Wait(ctx, c) }}
}

func copyBytes(f *fields) command {
	j, src, dst, size := f.job, f.place("SRC", "SOFF"), f.place("DST", "DOFF"), f.number("LEN")
	count, srcStride, dstStride := int64(1), size, size
	if len(f.rest) > 0 {
		count, srcStride, dstStride = f.rowCount(), f.number("SSTRIDE"), f.number("DSTRIDE")
	}
	f.fits(src, count, size, srcStride)
	f.fits(dst, count, size, dstStride)
	if count == 1 {
		return command{target: dst.File, source: src.File, span: heap.Span{Local: dst.Offset, Remote: src.Offset, Len: size}}
	}
	return command{target: dst.File, run: func(ctx context.Context) error {
		return j.RMA.CopyStrided(ctx, rma.Strided{Place: dst.Place, Stride: dstStride}, rma.Strided{Place: src.Place, Stride: srcStride}, count, size)
	}}
}

func gather(f *fields) command {
	j, x := f.job, f.indexed(f.file("SRC", true), f.place("DST", "DOFF"))
	return command{target: x.Packed.File, run: func(ctx context.Context) error { return j.RMA.Gather(ctx, x) }}
}

func scatter(f *fields) command {
	packed := f.place("SRC", "SOFF")
	j, x := f.job, f.indexed(f.file("DST", true), packed)
	return command{target: x.Table, run: func(ctx context.Context) error { return j.RMA.Scatter(ctx, x) }}
}

func (f *fields) indexed(table rma.File, packed place) rma.Indexed {
	size, index, count := f.number("ROW"), f.place("INDEX", "IOFF"), f.rowCount()
	if size == 0 {
		f.invalid("ROW", "a row has at least one byte")
	}
	f.fits(packed, count, size, size)
	f.fits(index, count, 8, 8)
	return rma.Indexed{Table: table, Packed: packed.Place, Index: index.Place, Count: count, Size: size}
}

// runCollective takes part in a collective.
type runCollective func(context.Context, collective.Call) error

// asCollective adds what all collective lines share: their members, and one spelling of the line.
func asCollective(parse func(*fields) runCollective) func(*fields) command {
	return func(f *fields) command {
		f.collective, f.meaning = true, []string{f.verb}
		j, run := f.job, parse(f)
		line, leaders := strings.Join(f.meaning, " "), f.options.pes == "leaders"
		var members []int
		if !leaders {
			members = f.members(f.options.pes)
		}
		f.options.pes = ""
		return command{collective: func(ctx context.Context, c collective.Call) (err error) {
			c.Line, c.Members = line, members
			if leaders {
				c.Members, err = j.Peers.Leaders(interrupt.Terminated(ctx))
			}
			if code := errno.Of(err); code == syscall.EINTR || code == syscall.ETIMEDOUT { // with no members, it cannot count as cancelled
				return errno.New(syscall.EHOSTDOWN, "pes: the leaders are not known, since a PE has not joined")
			} else if err != nil {
				return err
			}
			return run(ctx, c)
		}}
	}
}

func barrier(f *fields) runCollective {
	if len(f.rest) > 0 {
		label := f.next("LABEL")
		f.mean(label)
		if strings.Contains(label, "=") {
			f.invalid("LABEL", "%q looks like an option, and those are pes= and timeout=", label)
		}
	}
	return f.job.Teams.Barrier
}

func reduce(f *fields) runCollective {
	r, err := heap.NewReduction(f.keyword("OP"), f.keyword("TYPE"))
	if f.err == nil {
		f.err = err
	}
	j, src, dst, count := f.job, f.place("SRC", "SOFF"), f.place("DST", "DOFF"), f.number("COUNT")
	for _, p := range []place{src, dst} {
		if f.err == nil && p.Offset%r.Width != 0 {
			f.invalid(p.field, "%d is not a multiple of the element size, %d", p.Offset, r.Width)
		}
		f.fits(p, count, r.Width, r.Width)
	}
	return func(ctx context.Context, c collective.Call) error {
		return j.Teams.Reduce(ctx, c, r, dst.Place, src.Place, count)
	}
}

func broadcast(f *fields) runCollective {
	j, root, at, size := f.job, int(f.number("ROOT")), f.place("FILE", "OFF"), f.number("LEN")
	f.fail("ROOT", j.Peers.CheckPE(root))
	f.fits(at, 1, size, size)
	return func(ctx context.Context, c collective.Call) error {
		if c.Members != nil && !slices.Contains(c.Members, root) {
			return errno.New(syscall.EINVAL, "ROOT: PE %d is not a member", root)
		}
		return j.Teams.Broadcast(ctx, c, root, at.Place, size)
	}
}

// blocks parses collect, whose source is one block, or alltoall, whose source has one for each member.
func blocks(eachItsOwn bool) func(*fields) runCollective {
	return func(f *fields) runCollective {
		j, src, dst, size := f.job, f.place("SRC", "SOFF"), f.place("DST", "DOFF"), f.number("LEN")
		return func(ctx context.Context, c collective.Call) error {
			members := int64(j.Teams.Size(c))
			exchange, sent := j.Teams.Collect, int64(1)
			if eachItsOwn {
				exchange, sent = j.Teams.AllToAll, members
			}
			var ranges fields
			ranges.fits(src, sent, size, size)
			ranges.fits(dst, members, size, size)
			if ranges.err != nil {
				return ranges.err
			}
			return exchange(ctx, c, dst.Place, src.Place, size)
		}
	}
}
