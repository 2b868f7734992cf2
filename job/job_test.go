package job_test

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"shmemfs/job/jobtest"
	"shmemfs/job/peer"
	"shmemfs/job/state"
	"shmemfs/keyxchg/rpc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// FuzzCalls makes any call that an authenticated peer could. The PE must keep its heap.
func FuzzCalls(f *testing.F) {
	for _, seed := range [][2]string{
		{"pull", `{"Dst":{"ID":1},"Src":{"ID":1},"SrcPE":0,"Spans":[{"Local":9223372036854775807,"Len":9}]}`},
		{"pull", `{"Dst":{"ID":1},"Src":{"ID":1},"SrcPE":-1}`},
		{"relay", `{"Segment":{"ID":1},"Len":1099511627776,"Targets":[0]}`},
		{"relay", `{"Segment":{"ID":1},"Slot":-5,"Offset":-1,"Len":8,"Targets":[0,7]}`},
		{"wait", `{"Segment":{"ID":1},"Offset":1,"Width":99,"Less":true}`},
		{"propose", `{"Kind":"alloc","ID":77,"Name":"eA==","Size":-1}`},
		{"propose", `{"Kind":"alloc","ID":1,"Name":"eA==","Size":8}`},
		{"propose", `{"Kind":"resize","ID":1,"Size":9223372036854775807}`},
		{"cancel", `{"Members":[0,9],"Failed":{"First":7,"Last":2}}`},
		{"key", `{"Segment":{"ID":5},"Transport":"tcp"}`},
		{"lock", `{"Segment":{"ID":1},"Lock":{"Mode":"?","Start":9}}`},
	} {
		f.Add(seed[0], seed[1])
	}
	f.Fuzz(func(t *testing.T, method, body string) {
		pe := jobtest.Start(t, 1, 1<<16)[0]
		before, names := pe.Catalogue.Lookup(state.HeapName), pe.Peers.Methods()
		i, _ := slices.BinarySearch(names, strings.ToLower(method))
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		_, _ = peer.Call(ctx, pe.Peers, 0, rpc.Method[json.RawMessage, json.RawMessage](names[i%len(names)]), json.RawMessage(body))
		if after, err := pe.Catalogue.Resolve(ctx, before.Ref()); err != nil || after != before || pe.Catalogue.Lookup(state.HeapName) != before {
			t.Errorf("the heap has gone: %v", err)
		}
	})
}
