// Package accept runs a listener.
package accept

import (
	"context"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// NoDescriptor is all that a caller is sent when the listening process cannot keep its
// connection open. It is as long as a TLS record's header, so a TLS client reports it whole.
const NoDescriptor = "NOFD\n"

// retryAfter is how long a listener that has failed waits before it tries again.
const retryAfter = 20 * time.Millisecond

// Each runs serve in a goroutine for each connection. When ctx ends it closes the
// listener and waits for them.
//
// It keeps one descriptor spare. When the process has no others left, it uses that one
// to answer callers with NoDescriptor, so that they need not wait for their timeout.
func Each(ctx context.Context, listener net.Listener, serve func(net.Conn)) {
	var serving sync.WaitGroup
	defer serving.Wait()
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	var spare *os.File
	defer func() { _ = spare.Close() }()
	for ctx.Err() == nil {
		if spare == nil {
			spare = openSpare()
		}
		socket, err := listener.Accept()
		if err != nil && ctx.Err() == nil {
			// At the limit, accept(2) fails even if nobody is calling. The spare must not be given
			// up until somebody is, or another part of the process would take its place.
			if !awaitCaller(listener) {
				continue
			}
			if spare == nil {
				time.Sleep(retryAfter)
				continue
			}
			socket, spare = acceptWithSpare(listener, spare)
		}
		if socket != nil {
			serving.Go(func() { serve(socket) })
		}
	}
}

// openSpare gives nil if there is no descriptor to be had.
func openSpare() *os.File {
	spare, _ := os.Open(os.DevNull)
	return spare
}

// awaitCaller reports whether a connection is waiting to be accepted, or comes within retryAfter.
func awaitCaller(listener net.Listener) (calling bool) {
	raw, err := listener.(syscall.Conn).SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) {
			ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(retryAfter.Milliseconds()))
			calling = ready > 0
		})
	}
	if err != nil {
		time.Sleep(retryAfter)
	}
	return calling
}

// acceptWithSpare closes spare to make room for a caller. It returns the caller's socket
// if there has come to be room for a new spare too, and otherwise turns the caller away.
func acceptWithSpare(listener net.Listener, spare *os.File) (socket net.Conn, newSpare *os.File) {
	_ = spare.Close()
	socket, err := listener.Accept()
	if err != nil {
		time.Sleep(retryAfter)
		return nil, nil
	}
	if newSpare := openSpare(); newSpare != nil {
		return socket, newSpare
	}
	_, _ = io.WriteString(socket, NoDescriptor) // a new socket has room for it, so this cannot block
	_ = socket.Close()
	return nil, nil
}
