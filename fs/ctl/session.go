// Package ctl is the language of the ctl file, and the state of one descriptor for it.
package ctl

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"syscall"

	"shmemfs/internal/errno"
	"shmemfs/internal/job"
)

// Limits of one descriptor.
const (
	LongestLine = 64 << 10
	MostReplies = 1 << 17
)

// Session is one open description of ctl.
type Session struct {
	job     *job.Job
	dir     string
	replies replies

	mu      sync.Mutex // held while lines run
	fence   job.Fence
	partial []byte // the start of a line whose end has not come
	failed  failure
	cutOff  bool // the last write did not succeed, so its writer did not mean the line to end there
	batch   batch
	split   []string
	fields  fields
}

// failure remembers the last write if it failed. Clients send a failed write again,
// some of them unasked, and the lines of it that ran must not run twice.
type failure struct {
	sent []byte // up to the end of the line that failed
	done int    // how much of that ran
	err  error  // set if the line itself must not run again
}

// NewSession starts a session for the mount at dir. One that cannot be read keeps no replies.
func NewSession(j *job.Job, dir string, readable bool) *Session {
	return &Session{job: j, dir: dir, fence: j.NewFence(), replies: replies{keep: readable}, split: make([]string, 0, 16)}
}

// Write runs the lines in data. If ctx is cancelled it returns the length of the
// lines that have finished or, if none has, EINTR.
func (s *Session) Write(ctx context.Context, data []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	start := 0
	if previous := s.failed; previous.sent != nil {
		if !bytes.HasPrefix(data, previous.sent) {
			s.partial = s.partial[:0]
		} else if start = previous.done; previous.err != nil {
			s.replies.fail(fmt.Errorf("%w (not run again; to repeat it, write a blank line first)", previous.err))
			return 0, previous.err
		}
		s.failed = failure{}
	}
	done, end, err := s.run(ctx, data, start)
	if s.cutOff = err != nil; done > 0 {
		s.partial = s.partial[:0]
	}
	switch {
	case err == nil:
		s.partial = append(s.partial, data[done:]...)
		return len(data), nil
	case errno.Of(err) == syscall.EINTR && done > 0:
		return done, nil
	case errno.Of(err) == syscall.EINTR:
		return 0, err
	}
	s.failed = failure{sent: bytes.Clone(data[:end]), done: done}
	_, uncertain := errors.AsType[*job.Uncertain](err)
	if _, lost := errors.AsType[*job.LostPut](err); uncertain || lost {
		s.failed.err = err
	}
	s.replies.fail(err)
	return 0, err
}

// run runs the whole lines from data[done:]. It returns how far it got and, on
// failure, where the lines that failed end.
func (s *Session) run(ctx context.Context, data []byte, done int) (_, end int, err error) {
	defer s.batch.reset()
	for end = done; ; {
		line, _, whole := bytes.Cut(data[end:], []byte{'\n'})
		next := min(end+len(line)+1, len(data))
		if end == 0 && len(s.partial) > 0 {
			line = append(s.partial[:len(s.partial):len(s.partial)], line...)
		}
		c, isCommand, parseErr := s.parse(line, whole)
		if !whole || parseErr != nil || isCommand && !s.batch.accepts(&c) {
			if err := s.runBatch(ctx); err != nil {
				return done, end, err
			}
			if done = end; parseErr != nil || !whole {
				return done, next, parseErr
			}
		}
		if end = next; isCommand {
			s.batch.add(s.fields.verb, &c)
		}
		if c.run != nil { // at once, since the next line may depend on it even to be read
			if err := s.runBatch(ctx); err != nil {
				return done, end, err
			}
			done = end
		}
	}
}

func (s *Session) parse(line []byte, whole bool) (c command, isCommand bool, err error) {
	if len(line) > LongestLine {
		return c, false, errno.New(syscall.EINVAL, "the line is longer than the limit of %d bytes", LongestLine)
	}
	if !whole {
		return c, false, nil
	}
	if bytes.IndexByte(bytes.TrimSpace(line), '\r') >= 0 { // a comment would swallow the lines after it
		return c, false, errno.New(syscall.EINVAL, "there is a carriage return within the line: end lines with LF or CRLF")
	}
	s.fields = fields{job: s.job, dir: s.dir, rest: s.split}
	if s.fields.split(string(line)); s.fields.verb == "" {
		return c, false, nil
	}
	c, err = s.fields.parse()
	if err == nil && c.replies && s.replies.waiting()+s.batch.replies >= MostReplies {
		err = errno.New(syscall.ENOBUFS, "%d replies are waiting, which is the limit: read some first", MostReplies)
	}
	if err != nil {
		return command{}, false, fmt.Errorf("%.40s: %w", s.fields.verb, err)
	}
	return c, true, nil
}

func (s *Session) runBatch(ctx context.Context) error {
	b := &s.batch
	if b.lines == 0 {
		return nil
	}
	defer b.reset()
	err := ctx.Err()
	if err == nil {
		err = b.run(ctx, s.job, &s.fence)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", b.verb, err)
	}
	for i, w := range b.words {
		if w.width != 0 {
			s.replies.add(w.format(b.ops[i].Result))
		}
	}
	return nil
}

// Unfinished reports whether a line has begun and not ended. It does not wait for running lines.
func (s *Session) Unfinished() bool {
	if !s.mu.TryLock() {
		return false
	}
	defer s.mu.Unlock()
	return !s.cutOff && len(bytes.TrimSpace(s.partial)) > 0
}

// Discard drops an unfinished line.
func (s *Session) Discard() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.partial = nil
}

// Read fills p from the oldest reply, and never from two.
func (s *Session) Read(p []byte) int { return s.replies.read(p) }

type replies struct {
	keep bool

	mu    sync.Mutex
	text  bytes.Buffer
	lines int
}

func (r *replies) add(line string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.keep && r.lines <= MostReplies { // one more than lines may use, for the error that says so
		r.text.WriteString(line)
		r.text.WriteByte('\n')
		r.lines++
	}
}

func (r *replies) fail(err error) {
	r.add(fmt.Sprintf("error: %.1000s", strings.ReplaceAll(err.Error(), "\n", "; ")))
}

func (r *replies) waiting() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.lines
}

func (r *replies) read(p []byte) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	length := bytes.IndexByte(r.text.Bytes(), '\n') + 1
	if length > 0 && length <= len(p) {
		r.lines--
	}
	return copy(p, r.text.Next(min(length, len(p))))
}
