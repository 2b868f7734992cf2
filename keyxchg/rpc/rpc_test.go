package rpc

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"shmemfs/internal/errno"
)

const block Method[int, int] = "block"

func handlers() Handlers {
	h := Handlers{}
	block.Handle(h, func(ctx context.Context, n int) (int, error) {
		<-ctx.Done()
		if n < 0 {
			return 0, ctx.Err()
		}
		return n, nil
	})
	return h
}

func TestACancelledCallLearnsItsFate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		go Serve(t.Context(), far, time.Second, handlers())
		client := NewClient(near, "it", time.Second)
		defer client.Close(nil)
		for in, want := range map[int]error{7: nil, -1: context.DeadlineExceeded} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Hour) // far beyond the timeout, so heartbeats must work
			out, err := block.Call(ctx, client, in)
			cancel()
			if !errors.Is(err, want) || out != max(in, 0) {
				t.Errorf("%d gave %d, %v", in, out, err)
			}
		}
	})
}

func TestSilenceEndsCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		go func() { _, _ = io.Copy(io.Discard, far) }()
		start := time.Now()
		_, err := block.Call(t.Context(), NewClient(near, "it", time.Minute), 1)
		if errno.Of(err) != syscall.EHOSTDOWN || !errors.Is(err, errno.ErrSilent) || time.Since(start) != time.Minute {
			t.Errorf("got %v after %v", err, time.Since(start))
		}
	})
}

func FuzzReceive(f *testing.F) {
	f.Add([]byte("\x19\x00\x00\x00{\"ID\":1,\"Method\":\"block\"}"))
	f.Add([]byte("\xff\xff\xff\xff{}"))
	f.Fuzz(func(t *testing.T, data []byte) {
		got, err := Receive[frame](bytes.NewReader(data))
		var again bytes.Buffer
		if err != nil || Send(&again, got) != nil {
			return
		}
		if back, err := Receive[frame](&again); err != nil || back.ID != got.ID || back.Method != got.Method {
			t.Errorf("%+v came back as %+v, %v", got, back, err)
		}
	})
}
