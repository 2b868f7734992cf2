package notices

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestTheSurvivorsAlwaysFormOneTree(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		npes := 1 + random.IntN(40)
		order := random.Perm(npes)
		survivors, lost := order[:1+random.IntN(npes)], map[int]bool{}
		for _, pe := range order[len(survivors):] {
			lost[pe] = true
		}
		reached, ends := []int{survivors[0]}, 0
		for i := 0; i < len(reached); i++ {
			for _, next := range neighbours(reached[i], npes, lost) {
				if lost[next] || !slices.Contains(neighbours(next, npes, lost), reached[i]) {
					t.Fatalf("of %d PEs without %v, PE %d has the neighbour %d, which is lost or disagrees", npes, lost, reached[i], next)
				}
				ends++
				if !slices.Contains(reached, next) {
					reached = append(reached, next)
				}
			}
		}
		if len(reached) != len(survivors) || ends != 2*(len(survivors)-1) {
			t.Fatalf("of %d PEs without %v, %d edges reach %v", npes, lost, ends/2, reached)
		}
	}
}
