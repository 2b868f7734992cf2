package rma

import (
	"slices"
	"sort"
)

// ranges is a set of bytes, as rising ranges that do not overlap.
type ranges []byteRange

// byteRange includes both of its ends, as a lock does.
type byteRange struct{ start, end uint64 }

// overlapping gives the ranges that have a byte from start to end, as the bounds of a slice.
func (rs ranges) overlapping(start, end uint64) (from, to int) {
	from = sort.Search(len(rs), func(i int) bool { return rs[i].end >= start })
	to = sort.Search(len(rs), func(i int) bool { return rs[i].start > end })
	return from, max(from, to)
}

// add joins the new range with any that it overlaps or touches.
func (rs *ranges) add(start, end uint64) {
	from, to := rs.overlapping(max(start, 1)-1, max(end, end+1))
	if from < to {
		start, end = min(start, (*rs)[from].start), max(end, (*rs)[to-1].end)
	}
	*rs = slices.Replace(*rs, from, to, byteRange{start, end})
}

// remove reports whether the set had any of the bytes.
func (rs *ranges) remove(start, end uint64) bool {
	from, to := rs.overlapping(start, end)
	if from == to {
		return false
	}
	var left []byteRange
	if first := (*rs)[from]; first.start < start {
		left = append(left, byteRange{first.start, start - 1})
	}
	if last := (*rs)[to-1]; last.end > end {
		left = append(left, byteRange{end + 1, last.end})
	}
	*rs = slices.Replace(*rs, from, to, left...)
	return true
}
