package fuseloop

import (
	"encoding/binary"
	"errors"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/internal/spin"
)

// A few idle workers stay for good, and more for as long as clients keep them busy.
const (
	lastingSleepers  = 2
	mostSleepers     = 32
	idleMilliseconds = 500
)

// wakers are the descriptors that wake an idle worker:
//
//	sleepSet  stopEvent
//	          workSet    the device, unreadEvent, backlog.event
//
// workSet is muted while there is a reader. The device is not in sleepSet itself, because
// the kernel would wake a sleeper for each of its requests even while it was muted there.
type wakers struct {
	sleepSet, workSet int // epoll sets
	stopEvent         int // an eventfd that is readable once the loop has stopped
	unreadEvent       int // an eventfd that is readable while there is an unreadRequest
	opened            []int
}

func (l *Loop) openWakers() error {
	var failure error
	keep := func(fd int, err error) int {
		if err == nil {
			l.opened = append(l.opened, fd)
		} else {
			failure = err
		}
		return fd
	}
	for _, set := range []*int{&l.sleepSet, &l.workSet} {
		*set = keep(unix.EpollCreate1(unix.EPOLL_CLOEXEC))
	}
	for _, event := range []*int{&l.stopEvent, &l.unreadEvent, &l.backlog.event} {
		*event = keep(unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK))
	}
	if failure != nil {
		return failure
	}
	add := func(set, fd int, flags uint32) error {
		return unix.EpollCtl(set, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN | flags})
	}
	return errors.Join(add(l.workSet, l.device, 0), add(l.workSet, l.unreadEvent, 0), add(l.workSet, l.backlog.event, 0),
		add(l.sleepSet, l.workSet, unix.EPOLLONESHOT), add(l.sleepSet, l.stopEvent, 0))
}

func (l *Loop) closeWakers() {
	l.backlog.forgetEvent()
	for _, fd := range l.opened {
		_ = unix.Close(fd)
	}
}

var oneEvent = binary.NativeEndian.AppendUint64(nil, 1)

// raise makes an eventfd readable, and lower undoes that.
func raise(event int) { _, _ = spin.Write(event, oneEvent, nil, 0) }

func lower(event int) {
	var count [8]byte
	_, _ = spin.Read(event, count[:], 0)
}

// startReading makes the caller the reader, and reports false if there is one already.
func (l *Loop) startReading() bool {
	l.rolesMu.Lock()
	defer l.rolesMu.Unlock()
	if l.hasReader {
		return false
	}
	l.hasReader = true
	_ = unix.EpollCtl(l.sleepSet, unix.EPOLL_CTL_MOD, l.workSet, &unix.EpollEvent{})
	return true
}

// stopReading gives up the role of reader, so that the next request wakes one sleeper.
func (l *Loop) stopReading() {
	l.rolesMu.Lock()
	defer l.rolesMu.Unlock()
	l.hasReader = false
	if err := unix.EpollCtl(l.sleepSet, unix.EPOLL_CTL_MOD, l.workSet, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT}); err != nil {
		l.fail(err)
	}
}

// sleep waits for a request. It reports false if this worker is not needed any more.
func (l *Loop) sleep() bool {
	l.rolesMu.Lock()
	if l.sleepers >= mostSleepers {
		l.rolesMu.Unlock()
		return false
	}
	l.sleepers++
	timeout := idleMilliseconds
	if l.sleepers <= lastingSleepers {
		timeout = -1
	}
	l.rolesMu.Unlock()

	var events [1]unix.EpollEvent
	woken, err := unix.EpollWait(l.sleepSet, events[:], timeout)

	l.rolesMu.Lock()
	defer l.rolesMu.Unlock()
	l.sleepers--
	if l.life.Err() != nil {
		return false
	}
	if l.sleepers == 0 { // somebody must be there for the next request, in case this one blocks
		l.Go(l.work)
	}
	return woken > 0 || err != nil
}

// work is the life of one worker, which gets its buffers when it is first woken.
func (l *Loop) work() {
	var w *worker
	for l.sleep() {
		if w == nil {
			var err error
			if w, err = newWorker(l); err != nil {
				l.log.Error("no memory for another request", "error", err)
				time.Sleep(100 * time.Millisecond)
				l.passOnWakeUp()
				continue
			}
			defer w.close()
		}
		for w.isReader = l.startReading(); w.isReader; {
			w.serveNext()
		}
	}
}

// passOnWakeUp wakes another sleeper in place of one that could not take the request.
func (l *Loop) passOnWakeUp() {
	if l.startReading() {
		l.stopReading()
	}
}

// read polls for up to budget for the next request. Only the reader may call it.
func (l *Loop) read(buffer []byte, budget time.Duration) (int, syscall.Errno) {
	switch {
	case len(l.unreadRequest) > 0:
		lower(l.unreadEvent)
		n := copy(buffer, l.unreadRequest)
		l.unreadRequest = l.unreadRequest[:0]
		return n, 0
	case l.backlog.awaited.Load():
		return l.backlog.read(l.device, buffer)
	}
	return spin.Read(l.device, buffer, budget)
}

// unread makes the next read return the request that was just read.
func (l *Loop) unread(request []byte) {
	l.unreadRequest = append(l.unreadRequest, request...)
	raise(l.unreadEvent)
}
