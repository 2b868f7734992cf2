package heap

import (
	"os"

	"golang.org/x/sys/unix"
)

// SetOwner records which process made another PE's inbox, and so every segment that is mapped
// with it. It takes over pidfd. Call it before the inbox is shared.
func (i *Inbox) SetOwner(pidfd *os.File) { i.owner = pidfd }

// OpenOwner returns a non-blocking pidfd for the process that made the memory, which becomes
// readable when that process ends. It returns nil if the process is not known. s must be retained.
func (s *Segment) OpenOwner() (*os.File, error) {
	if s.inbox == nil || s.inbox.owner == nil {
		return nil, nil
	}
	fd, err := unix.FcntlInt(s.inbox.owner.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "a PE's process"), nil
}
