package locks

import (
	"context"
	"math/rand/v2"
	"testing"
	"testing/synctest"
)

func TestRangesAgreeWithAByteModel(t *testing.T) {
	const size, owners = 24, 3
	random := rand.New(rand.NewPCG(1, 1))
	var table Table
	var model [owners][size]Mode
	for step := range 20000 {
		owner, start := random.IntN(owners), random.Uint64N(size)
		l := Lock{Owner: Owner{PE: owner}, Mode: []Mode{Unlocked, Unlocked, Shared, Exclusive}[random.IntN(4)], Start: start, End: start + random.Uint64N(size-start)}
		free := true
		for other := range owners {
			for _, held := range model[other][l.Start : l.End+1] {
				free = free && (other == owner || l.Mode == Unlocked || held == Unlocked || held == Shared && l.Mode == Shared)
			}
		}
		if err := table.Set(t.Context(), l, false); (err == nil) != free {
			t.Fatalf("step %d: %+v gave %v", step, l, err)
		}
		for at := l.Start; free && at <= l.End; at++ {
			model[owner][at] = l.Mode
		}
		var got [owners][size]Mode
		for _, held := range table.Held() {
			for at := held.Start; at <= held.End; at++ {
				got[held.PE][at] += held.Mode
			}
		}
		if got != model {
			t.Fatalf("step %d: holds %v, want %v", step, got, model)
		}
	}
}

func TestReadersDoNotOvertakeAWaitingWriter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		granted := make(chan int, 3)
		ask := func(ctx context.Context, pe int, mode Mode) {
			go func() {
				if table.Set(ctx, Lock{Owner: Owner{PE: pe}, Mode: mode}, true) == nil {
					granted <- pe
				}
			}()
			synctest.Wait()
		}
		writer, giveUp := context.WithCancel(t.Context())
		ask(t.Context(), 0, Shared)
		ask(writer, 1, Exclusive)
		ask(t.Context(), 2, Shared)
		if len(granted) != 1 {
			t.Errorf("%d locks were granted, want only the first", len(granted))
		}
		giveUp()
		if first, second := <-granted, <-granted; first != 0 || second != 2 {
			t.Errorf("PEs %d and %d got the lock", first, second)
		}
	})
}
