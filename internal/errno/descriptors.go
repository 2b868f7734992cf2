package errno

import (
	"errors"
	"syscall"
)

// IsOutOfDescriptors reports whether err comes of a process's or a host's limit on open
// files. Such a failure says nothing about a peer's health, and passes when files are closed.
func IsOutOfDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// OutOfDescriptors is the EMFILE for a daemon that cannot open another file. who is
// "this PE", for example.
func OutOfDescriptors(who string) error {
	return New(syscall.EMFILE, "%s is out of file descriptors: raise `ulimit -n` for its daemon", who)
}

// ExplainDescriptors adds the cure to an error that comes of this process reaching a
// limit on open files. It returns any other error, and nil, unchanged.
func ExplainDescriptors(err error) error {
	if _, explained := errors.AsType[*Error](err); explained || !IsOutOfDescriptors(err) {
		return err
	}
	if errors.Is(err, syscall.ENFILE) {
		return New(syscall.EMFILE, "this host is out of file descriptors: raise `sysctl fs.file-max`, and check `ulimit -n`")
	}
	return OutOfDescriptors("this PE")
}
