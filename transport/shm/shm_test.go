package shm

import (
	"testing"
	"time"

	"go.uber.org/goleak"

	"shmemfs/transport/transporttest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestConformance(t *testing.T) {
	connect := func(t *testing.T) *transporttest.Pair {
		var ends [2]*Transport
		for i := range ends {
			var err error
			ends[i], err = New(10 * time.Second)
			if err != nil {
				t.Fatal(err)
			}
		}
		return transporttest.Connect(t, ends[0], ends[1])
	}
	transporttest.Run(t, connect)
	transporttest.RunOrder(t, connect)
}
