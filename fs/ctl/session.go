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
	"shmemfs/internal/interrupt"
	"shmemfs/job"
	"shmemfs/job/rma"
)

// Limits of one descriptor.
const (
	LongestLine = 64 << 10
	MostReplies = 1 << 17
)

// Session is one open description of ctl.
type Session struct {
	job      *job.Job
	dir      string
	replies  replies
	activity activity

	mu      sync.Mutex // held while lines run
	fence   *rma.Fence
	partial []byte // the start of a line whose end has not come
	failed  failure
	cutOff  bool // the last write did not succeed, so its writer did not mean the line to end there
	batch   batch
	split   []string
	fields  fields
	line    string // the last that was parsed
}

// failure remembers the last write if it failed. Clients send a failed write again,
// some of them unasked, and the lines of it that ran must not run twice.
type failure struct {
	sent []byte // all of the write
	done int    // how much of that ran
	end  int    // where the line that failed ends
	err  error  // set if that line must not run again either

	described Failure
}

// finalError is the failure of a line that must not be tried again unless its writer asks for that.
type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

// isFinal is true if the line may have taken effect, or if what it reports would be reported only once.
func isFinal(err error) bool {
	_, final := errors.AsType[finalError](err)
	_, uncertain := errors.AsType[*rma.Uncertain](err)
	_, lost := errors.AsType[*rma.LostPut](err)
	return final || uncertain || lost
}

// NewSession starts a session for the mount at dir. One that cannot be read keeps no replies.
func NewSession(j *job.Job, dir string, readable bool) *Session {
	return &Session{job: j, dir: dir, fence: j.RMA.NewFence(), replies: replies{keep: readable}, split: make([]string, 0, 16)}
}

// Write runs the lines in data. If a signal ends a line that has had no effect, it returns
// the length of the lines that have finished or, if none has, EINTR.
func (s *Session) Write(ctx context.Context, data []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	start, err := s.skipResent(data)
	if err != nil {
		return 0, err
	}
	done, end, err := s.run(ctx, data, start)
	if abandoned := interrupt.Abandoned(ctx); abandoned != ctx && abandoned.Err() != nil && (err == nil || errno.Of(err) == syscall.EINTR) {
		// The writer has been told that the write failed, whatever became of it.
		err = finalError{errno.New(syscall.ECANCELED, "its writer stopped waiting, and it may have taken effect")}
	}
	s.cutOff = err != nil
	var described Failure
	if err != nil && done == 0 {
		described = failureOf(string(s.partial)+string(data[:end]), err)
	} else if err != nil {
		described = failureOf(string(data[done:end]), err)
	}
	if done > 0 {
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
	s.failed = failure{sent: bytes.Clone(data), done: done, end: end, described: described}
	if isFinal(err) {
		s.failed.err = err
	}
	s.replies.fail(err)
	s.noteFailure(described)
	return 0, err
}

// skipResent compares a write with the last one, if that failed, and says where to start in it.
func (s *Session) skipResent(data []byte) (start int, _ error) {
	previous := s.failed
	if previous.sent == nil {
		return 0, nil
	}
	s.failed = failure{}
	// A buffered file keeps the bytes of a failed write, so its writer's blank line comes after them.
	added, resent := bytes.CutPrefix(data, previous.sent)
	firstAdded, _, whole := bytes.Cut(added, []byte{'\n'})
	switch {
	case previous.err != nil && resent && whole && len(bytes.TrimSpace(firstAdded)) == 0 && bytes.HasSuffix(previous.sent, []byte{'\n'}):
		s.partial = s.partial[:0]
		return len(previous.sent), nil
	case !bytes.HasPrefix(data, previous.sent[:previous.end]):
		s.partial = s.partial[:0]
		return 0, nil
	case previous.err == nil:
		return previous.done, nil
	}
	s.failed = previous
	s.failed.sent = bytes.Clone(data)
	s.replies.fail(fmt.Errorf("not run again, and to repeat it, write a blank line first: %w", previous.err))
	s.noteFailure(previous.described)
	return 0, previous.err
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
		c, isCommand, parseErr := s.parse(ctx, line, whole)
		if !whole || parseErr != nil || isCommand && !s.batch.accepts(&c) {
			if err := s.runBatch(ctx); err != nil {
				return done, end, err
			}
			done = end
			if parseErr != nil || !whole {
				return done, next, parseErr
			}
		}
		end = next
		if isCommand {
			s.batch.add(s.fields.verb, &c)
		}
		if c.isAlone() { // at once, since the next line may depend on it even to be read
			if err := s.runBatch(ctx); err != nil {
				return done, end, err
			}
			done = end
		}
	}
}

func (s *Session) parse(ctx context.Context, line []byte, whole bool) (c command, isCommand bool, err error) {
	if len(line) > LongestLine {
		return c, false, errno.New(syscall.EINVAL, "the line is longer than the limit of %d bytes", LongestLine)
	}
	if !whole {
		return c, false, nil
	}
	if bytes.IndexByte(bytes.TrimSpace(line), '\r') >= 0 { // a comment would swallow the lines after it
		return c, false, errno.New(syscall.EINVAL, "there is a carriage return within the line: end lines with LF or CRLF")
	}
	s.fields = fields{ctx: ctx, job: s.job, dir: s.dir, rest: s.split}
	s.line = string(line)
	s.fields.split(s.line)
	if s.fields.verb == "" {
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
	if b.verb == "wait" { // it runs as soon as it has been parsed
		s.activity.beginWait(s.line)
		defer s.activity.endWait()
	}
	isCollective := b.first.collective != nil
	if ctx.Err() != nil && !isCollective { // a collective counts even if it is cancelled at once
		return fmt.Errorf("%s: %w", b.verb, context.Cause(ctx))
	}
	if err := b.run(ctx, s.job, s.fence); err != nil && isCollective {
		return finalError{fmt.Errorf("%s: %w; writing it again on this descriptor needs a blank line first", b.verb, err)}
	} else if err != nil {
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
