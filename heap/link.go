package heap

import (
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"shmemfs/internal/errno"
)

// A segment's path names a descriptor, as /proc/123/fd/512 does. If that number were soon used
// again, a path that a program read earlier would lead to other memory. So links hands out numbers
// in rising order, above those in ordinary use, and starts again only at the limit on descriptors.
var links struct {
	mu   sync.Mutex
	next int
}

// Path returns a name under which this process's user can open the memory.
func (s *Segment) Path() (string, error) {
	if s.file == nil {
		return "", errno.New(unix.ENODEV, "System V memory has no path")
	}
	links.mu.Lock()
	defer links.mu.Unlock()
	if s.linked == 0 {
		var limit unix.Rlimit
		if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
			return "", err
		}
		lowest := int(min(limit.Cur/2, 1<<16))
		fd, err := unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, max(links.next, lowest))
		if err != nil || fd > 1<<20 {
			_ = unix.Close(fd)
			fd, err = unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, lowest)
			if err != nil {
				return "", errno.ExplainDescriptors(err)
			}
		}
		s.linked, links.next = fd, fd+1
	}
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), s.linked), nil
}
