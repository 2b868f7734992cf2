package ctl

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"shmemfs/job"
	"shmemfs/job/jobtest"
)

// alone starts a job of one PE, and returns its heap.
func alone(t *testing.T) (*job.Job, []byte) {
	pe := jobtest.Start(t, 1, 4096)[0]
	return pe.Job, pe.Bytes
}

// FuzzLines checks that it makes no difference where writes divide the text.
func FuzzLines(f *testing.F) {
	for _, seed := range []string{
		"set self/heap 0 1\r\n#x\nfetch_add pe/0/heap 0 -2 type=u32\ncompare_swap self/heap 8 0 0x10\nfetch self/heap 0\n",
		"set self/heap 8 3\ngather pe/*/heap self/heap 1k 8 self/heap 0 2\nscatter self/heap 0 self/heap 8 self/heap 0 2\nfetch self/heap 3\n",
		"alloc a 1k\ncopy self/heap 0 self/a 0 8 4 16 0\ncopy self/a 0 self/a 1 9\nfree a\nfetch self/a 0\n",
		"barrier x pes=0\nreduce max f32 self/heap 0 self/heap 4 9\nalltoall self/heap 0 self/heap 4 8 pes=leaders\nbroadcast 0 self/heap 0 0\n",
		"copy self/heap 0 self/heap 0 0x7fffffffffffffff 3 0 0\n", "wait self/heap 0 le 0 timeout=1h\n\x00\n",
	} {
		f.Add(seed, uint8(6))
	}
	f.Fuzz(func(t *testing.T, text string, step uint8) {
		if strings.Contains(strings.ToLower(text), "timeout") && !strings.Contains(text, "timeout=1h") {
			return // the outcome would depend on the clock
		}
		run := func(step int) (outcome string, late bool) {
			j, memory := alone(t)
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			defer cancel()
			s := NewSession(j, "/mnt", true)
			var err error
			for rest := []byte(text); len(rest) > 0 && err == nil; rest = rest[min(step, len(rest)):] {
				_, err = s.Write(ctx, rest[:min(step, len(rest))])
			}
			return fmt.Sprintf("%v %q %x", err, s.replies.text.String(), memory), ctx.Err() != nil
		}
		whole, late := run(len(text))
		if pieces, alsoLate := run(int(step) + 1); whole != pieces && !late && !alsoLate {
			t.Errorf("whole: %.300s\nin pieces: %.300s", whole, pieces)
		}
	})
}
