package fuseloop

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Type is how the mount table names the file system.
const Type = "fuse.shmemfs"

// MountOptions say where and how to mount.
type MountOptions struct {
	Source     string // as the mount table shows it
	Dir        string // absolute, with no symbolic links
	ReadOnly   bool
	AllowOther bool
	NoExec     bool
}

// Mount is a loop whose connection is mounted on a directory.
type Mount struct {
	*Loop
	dir    string
	number uint64 // the mount's device number, which tells it from a later mount on dir
}

// NewMount mounts a handler and serves it. A dead mount of this Type at the directory is cleared away first.
func NewMount(handler Handler, where MountOptions, options Options) (*Mount, error) {
	if err := ClearDead(where.Dir); err != nil {
		return nil, err
	}
	fd, err := attach(where)
	if err != nil {
		return nil, err
	}
	loop, err := Serve(fd, handler, options)
	if err != nil {
		_ = unix.Close(fd)
		return nil, errors.Join(err, Unmount(where.Dir))
	}
	return &Mount{Loop: loop, dir: where.Dir, number: deviceAt(where.Dir)}, nil
}

// Detach takes the mount out of the directory tree and stops the loop, even if files are open.
func (m *Mount) Detach() error {
	defer m.Stop()
	if m.unmounted.Load() || deviceAt(m.dir) != m.number {
		return nil // whatever is there now is not ours
	}
	return Unmount(m.dir)
}

// deviceAt sends no request, so it works on a mount that nobody serves.
func deviceAt(dir string) uint64 {
	var info unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, dir, unix.AT_STATX_DONT_SYNC, 0, &info) != nil {
		return 0
	}
	return unix.Mkdev(info.Dev_major, info.Dev_minor)
}

// ClearDead removes a shmemfs mount at dir whose daemon has died. It fails if there is a live one.
func ClearDead(dir string) error {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != dir, false })
	if err != nil || len(mounts) == 0 || mounts[len(mounts)-1].FSType != Type {
		return err
	}
	if err := unix.Statfs(dir, new(unix.Statfs_t)); !errors.Is(err, unix.ENOTCONN) && !errors.Is(err, unix.ECONNABORTED) {
		return fmt.Errorf("%s is already a mount of %s: unmount it, or choose another directory", dir, mounts[len(mounts)-1].Source)
	}
	return Unmount(dir)
}

// attach mounts with mount(2) where that is allowed, and otherwise through fusermount.
func attach(o MountOptions) (int, error) {
	if info, err := os.Stat(o.Dir); err != nil || !info.IsDir() {
		return -1, fmt.Errorf("%s is not a directory: make it with `mkdir -p %[1]s`", o.Dir)
	}
	fd, err := OpenDevice()
	if err != nil {
		return -1, err
	}
	data := fmt.Sprintf("max_read=%d", LargestTransfer)
	if o.AllowOther {
		data += ",allow_other,default_permissions"
	}
	flags, flagNames := uintptr(unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOATIME), ",nosuid,nodev,noatime"
	if o.ReadOnly {
		flags, flagNames = flags|unix.MS_RDONLY, flagNames+",ro"
	}
	if o.NoExec {
		flags, flagNames = flags|unix.MS_NOEXEC, flagNames+",noexec"
	}
	err = unix.Mount(o.Source, o.Dir, Type, flags, fmt.Sprintf("%s,fd=%d,rootmode=40000,user_id=%d,group_id=%d", data, fd, os.Geteuid(), os.Getegid()))
	if err == nil {
		return fd, nil
	}
	_ = unix.Close(fd)
	if !errors.Is(err, unix.EPERM) {
		return -1, fmt.Errorf("cannot mount on %s: %w", o.Dir, err)
	}
	source := strings.NewReplacer(`\`, `\\`, `,`, `\,`).Replace(o.Source)
	return attachByHelper(o.Dir, data+flagNames+",subtype=shmemfs,fsname="+source)
}

// OpenDevice opens /dev/fuse, or says how to make that possible.
func OpenDevice() (int, error) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("cannot open /dev/fuse (%w): as root, run `modprobe fuse && chmod 666 /dev/fuse`; give a container `--device /dev/fuse --cap-add SYS_ADMIN`", err)
	}
	return fd, nil
}

func attachByHelper(dir, options string) (int, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer func() { _ = unix.Close(pair[0]) }()
	theirs := os.NewFile(uintptr(pair[1]), "fusermount's socket")
	err = fusermount(theirs, "-o", options, "--", dir)
	_ = theirs.Close()
	if err != nil {
		return -1, err
	}
	control := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := unix.Recvmsg(pair[0], make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return -1, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	if err != nil || len(messages) == 0 {
		return -1, errors.New("fusermount3 sent no descriptor")
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return -1, err
	}
	return fds[0], nil
}

// Unmount takes a mount out of the directory tree. Its daemon ends when its last file is closed.
func Unmount(dir string) error {
	err := unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if errors.Is(err, unix.EPERM) {
		return fusermount(nil, "-u", "-z", "--", dir)
	}
	return err
}

// Fusermount finds the helper that mounts for ordinary users.
func Fusermount() (string, error) {
	// mount(8) gives its helpers no PATH.
	for _, name := range []string{"fusermount3", "/bin/fusermount3", "fusermount", "/bin/fusermount"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("only root can mount without fusermount3: install the fuse3 package")
}

func fusermount(socket *os.File, args ...string) error {
	path, err := Fusermount()
	if err != nil {
		return err
	}
	helper := exec.Command(path, args...)
	helper.Env, helper.ExtraFiles = []string{"_FUSE_COMMFD=3"}, []*os.File{socket}
	if output, err := helper.CombinedOutput(); err != nil {
		return fmt.Errorf("%s (%w)", strings.TrimSpace(string(output)), err)
	}
	return nil
}
