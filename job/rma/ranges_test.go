package rma

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestRangesAgreeWithAByteModel(t *testing.T) {
	const size = 24
	random := rand.New(rand.NewPCG(1, 1))
	var set ranges
	var model [size]bool
	for step := range 20000 {
		start, adds := random.Uint64N(size), random.IntN(2) == 0
		end := start + random.Uint64N(min(size-start, 6))
		if adds {
			set.add(start, end)
		} else if had := set.remove(start, end); had != slices.Contains(model[start:end+1], true) {
			t.Fatalf("step %d: removing %d-%d reported %v", step, start, end, had)
		}
		for at := start; at <= end; at++ {
			model[at] = adds
		}
		var got [size]bool
		for i, r := range set {
			if i > 0 && r.start <= set[i-1].end+1 {
				t.Fatalf("step %d: %v has ranges that touch", step, set)
			}
			for at := r.start; at <= r.end; at++ {
				got[at] = true
			}
		}
		if got != model {
			t.Fatalf("step %d: holds %v, want %v", step, got, model)
		}
	}
}
