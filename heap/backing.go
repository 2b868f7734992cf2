package heap

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// AttachSysV maps the whole of a System V segment, which stays when this one is closed.
func AttachSysV(id int, inbox *Inbox) (*Segment, error) {
	mapping, err := unix.SysvShmAttach(id, 0, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot attach System V segment %d (%w): `ipcs -m` lists the ids and their owners", id, err)
	}
	s := &Segment{fd: -1, sysV: id, mapping: mapping, foreign: true}
	return s.start(int64(len(mapping)), inbox), nil
}

// OpenFile maps a file that stays when the segment is closed. Its format is the bytes of the memory and
// nothing else. A file that has bytes keeps its length; any other gets size bytes. If
// the segment turns out not to be wanted, undo removes what OpenFile created.
func OpenFile(path string, size int64, inbox *Inbox) (s *Segment, undo func(), err error) {
	undo = func() { _ = os.Remove(path) }
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		undo = func() {}
		file, err = os.OpenFile(path, os.O_RDWR, 0)
	}
	if err != nil {
		return nil, nil, err
	}
	size, err = reserve(file, size)
	if err != nil {
		_ = file.Close()
	} else {
		s, err = Map(file, size, inbox)
	}
	if err != nil {
		undo()
		return nil, nil, err
	}
	return s, undo, nil
}

// reserve allocates the file's space and returns its size. A store to a mapping could not report a full disk.
func reserve(file *os.File, size int64) (int64, error) {
	info, err := file.Stat()
	if err != nil {
		return 0, err
	} else if !info.Mode().IsRegular() {
		return 0, fmt.Errorf("%s is not a regular file", file.Name())
	} else if info.Size() > 0 {
		size = info.Size()
	}
	fd := int(file.Fd())
	var system unix.Statfs_t
	if err := unix.Fstatfs(fd, &system); err != nil {
		return 0, err
	}
	if system.Type == unix.HUGETLBFS_MAGIC && size%system.Bsize != 0 {
		return 0, fmt.Errorf("%s is on hugetlbfs, so size=%d must be a multiple of %d", file.Name(), size, system.Bsize)
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Fallocate(fd, 0, 0, size)
	}
	if errors.Is(err, unix.EOPNOTSUPP) && info.Size() > 0 {
		return size, nil
	} else if err != nil && info.Size() == 0 {
		_ = file.Truncate(0) // give back what part was reserved
	}
	if err != nil {
		return 0, fmt.Errorf("cannot reserve %d bytes for %s, whose file system has %d free (%w): lower size= or make room", size, file.Name(), int64(system.Bavail)*system.Bsize, err)
	}
	return size, nil
}

// Sync writes a file on a disk back to it.
func (s *Segment) Sync() error {
	if !s.onDisk {
		return nil
	}
	return s.file.Sync()
}
