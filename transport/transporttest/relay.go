package transporttest

import (
	"io"
	"net"
	"sync"
	"testing"
)

// relay forwards TCP connections, and can hold their bytes up as a stopped peer would.
type relay struct {
	gate sync.RWMutex // write-locked while nothing may pass
}

// gated is a reader whose bytes wait at the relay's gate.
type gated struct {
	io.Reader
	gate *sync.RWMutex
}

func (g gated) Read(p []byte) (int, error) {
	n, err := g.Reader.Read(p)
	g.gate.RLock()
	defer g.gate.RUnlock()
	return n, err
}

// forward copies one direction, and ends both when that ends.
func (r *relay) forward(to, from net.Conn) {
	_, _ = io.Copy(to, gated{from, &r.gate})
	_ = to.Close()
	_ = from.Close()
}

// reconnectThroughRelay replaces p.Conn. After silence, the target hears and says
// nothing until resume is called or the test ends.
func (p *Pair) reconnectThroughRelay(t *testing.T) (silence func() (resume func())) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	var r relay
	var running sync.WaitGroup
	running.Go(func() {
		for {
			initiator, err := listener.Accept()
			if err != nil {
				return
			}
			target, err := net.Dial("tcp", p.address)
			if err != nil {
				_ = initiator.Close()
				continue
			}
			running.Go(func() { r.forward(target, initiator) })
			running.Go(func() { r.forward(initiator, target) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		running.Wait()
	})
	p.connect(t, listener.Addr().String())
	return func() func() {
		restore := func() {}
		if p.CutFabric != nil {
			restore = p.CutFabric()
		}
		r.gate.Lock()
		resume := sync.OnceFunc(func() {
			r.gate.Unlock()
			restore()
		})
		t.Cleanup(resume)
		return resume
	}
}
