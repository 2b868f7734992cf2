package supervise

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// longestLine is how much of a line is held back while its newline is awaited.
	longestLine = 1 << 20
	// pipeSize is what a pipe holds, unless its writer has changed that.
	pipeSize = 64 << 10
)

// output merges what the PEs print into this process's standard output and error.
//
// One goroutine does all the writing, so lines stay whole even after `2>&1`. A write to
// a reader that has stalled cannot be interrupted. So only that goroutine ever blocks in
// one, and abandon lets everything else go on without it.
type output struct {
	// failures gets the first error of each of the two streams, which is then written no more.
	failures chan error

	chunks    chan chunk
	abandoned chan struct{}
	abandon   func()
	writing   atomic.Pointer[time.Time] // when the write in progress began

	pipes   []*os.File
	sources sync.WaitGroup // everything that may still send a chunk
}

type chunk struct {
	to   *os.File
	text []byte
}

// newOutput also returns a channel that is closed once finish has been called and everything is written.
func newOutput() (*output, <-chan struct{}) {
	o := &output{failures: make(chan error, 2), chunks: make(chan chunk), abandoned: make(chan struct{})}
	o.abandon = sync.OnceFunc(func() { close(o.abandoned) })
	written := make(chan struct{})
	go func() {
		defer close(written)
		failed := map[*os.File]bool{}
		for c := range o.chunks {
			if failed[c.to] {
				continue
			}
			if err := o.write(c); err != nil {
				failed[c.to] = true
				o.failures <- err
			}
		}
	}()
	return o, written
}

// write goes a piece at a time, so that stalledFor can tell a slow reader from one that has stopped.
func (o *output) write(c chunk) error {
	defer o.writing.Store(nil)
	for len(c.text) > 0 {
		o.writing.Store(new(time.Now()))
		n, err := c.to.Write(c.text[:min(len(c.text), pipeSize)])
		c.text = c.text[n:]
		if errors.Is(err, unix.EAGAIN) { // another process has made the shared descriptor non-blocking
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(c.to.Fd()), Events: unix.POLLOUT}}, -1)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// stalledFor is how long the write in progress has been blocked.
func (o *output) stalledFor() time.Duration {
	if began := o.writing.Load(); began != nil {
		return time.Since(*began)
	}
	return 0
}

func (o *output) send(to *os.File, text []byte) {
	select {
	case o.chunks <- chunk{to, text}:
	case <-o.abandoned:
	}
}

// finish says that no more pipes or messages will be added.
func (o *output) finish() {
	go func() {
		o.sources.Wait()
		close(o.chunks)
	}()
}

// pipe returns a file for a PE to write to. Its lines go on to `to`, each after prefix.
func (o *output) pipe(to *os.File, prefix string) (*os.File, error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, fmt.Errorf("cannot make a pipe for a command's output: %w", err)
	}
	o.pipes = append(o.pipes, reader)
	o.sources.Go(func() {
		defer func() { _ = reader.Close() }()
		lines := &lineWriter{prefix: prefix, send: func(text []byte) { o.send(to, text) }}
		if _, err := io.Copy(lines, reader); errors.Is(err, os.ErrDeadlineExceeded) {
			_ = reader.SetReadDeadline(time.Time{})
			_, _ = io.CopyN(lines, reader, unread(reader))
		}
		lines.flush()
	})
	return writer, nil
}

// unread is the number of bytes that wait in a pipe.
func unread(pipe *os.File) int64 {
	count := 0
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { count, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ) })
	}
	return int64(count)
}

// closePipes passes on what the pipes hold now, and waits for no more. A process that has
// left its command's session, as with setsid, can keep a pipe open for ever.
func (o *output) closePipes() {
	for _, pipe := range o.pipes {
		_ = pipe.SetReadDeadline(time.Now()) // it fails on a pipe that has reached its end
	}
	o.pipes = nil
}

// lineWriter passes on whole lines.
type lineWriter struct {
	prefix  string
	send    func(text []byte) // it keeps text
	pending []byte
}

func (w *lineWriter) Write(p []byte) (int, error) {
	whole := bytes.LastIndexByte(p, '\n') + 1
	if whole == 0 && len(w.pending)+len(p) >= longestLine {
		whole = len(p)
	}
	if whole > 0 {
		w.pending = append(w.pending, p[:whole]...)
		w.flush()
	}
	w.pending = append(w.pending, p[whole:]...)
	return len(p), nil
}

func (w *lineWriter) flush() {
	text := w.pending
	w.pending = nil
	if w.prefix != "" {
		var tagged []byte
		for line := range bytes.Lines(text) {
			tagged = append(tagged, w.prefix...)
			tagged = append(tagged, bytes.TrimSuffix(line, []byte{'\n'})...)
			tagged = append(tagged, '\n')
		}
		text = tagged
	}
	if len(text) > 0 {
		w.send(text)
	}
}
