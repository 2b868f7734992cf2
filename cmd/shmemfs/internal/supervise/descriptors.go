package supervise

import (
	"fmt"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// firstExtra is the descriptor that the first of exec.Cmd.ExtraFiles becomes.
const firstExtra = 3

// takeInherited returns the descriptors above 2 that this process inherited, laid out as
// exec.Cmd.ExtraFiles so that each keeps its number: after `3>a 5>b` that is a, nil, b.
// From then on only a process that is given the list inherits them.
//
// Leaving them open across exec would not do, because Go's exec may use the numbers just
// above those that it was told about for descriptors of its own.
func takeInherited() ([]*os.File, error) {
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return nil, fmt.Errorf("cannot list the descriptors to pass on: %w", err)
	}
	var files []*os.File
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		if err != nil || fd < firstExtra || flags&unix.FD_CLOEXEC != 0 {
			continue // this process opened it
		}
		unix.CloseOnExec(fd)
		for len(files) <= fd-firstExtra {
			files = append(files, nil)
		}
		files[fd-firstExtra] = os.NewFile(uintptr(fd), entry.Name())
	}
	return files, nil
}

// withFile returns a copy of extra that has file at the lowest free descriptor, and that descriptor.
func withFile(extra []*os.File, file *os.File) ([]*os.File, int) {
	extra = append(slices.Clone(extra), nil)
	free := slices.Index(extra, nil)
	extra[free] = file
	return extra, firstExtra + free
}
