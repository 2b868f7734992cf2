package main

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"shmemfs/cmd/shmemfs/internal/daemon"
	"shmemfs/cmd/shmemfs/internal/supervise"
	"shmemfs/config"
	"shmemfs/config/units"
	shmemfs "shmemfs/fs"
	"shmemfs/fs/fuseloop"
	"shmemfs/heap"
	"shmemfs/keyxchg"
	"shmemfs/rdma"
)

// doctor collects findings. A note is something that only costs speed.
type doctor struct {
	options config.Options
	rows    [][]string
	failed  bool
}

func (d *doctor) ok(what, format string, args ...any) {
	d.rows = append(d.rows, []string{"ok", what, fmt.Sprintf(format, args...)})
}

func (d *doctor) note(what, format string, args ...any) {
	d.rows = append(d.rows, []string{"note", what, fmt.Sprintf(format, args...)})
}

func (d *doctor) check(what string, err error, fine string) bool {
	if err == nil {
		d.ok(what, "%s", fine)
	} else {
		d.rows, d.failed = append(d.rows, []string{"FAIL", what, strings.ReplaceAll(err.Error(), "\n", "; ")}), true
	}
	return err == nil
}

func doctorCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "doctor [-o OPTIONS]", Short: "Check this host, and say how to fix what is wrong", Args: cobra.NoArgs}
	config.AddHiddenFlags(cmd.Flags())
	cmd.RunE = func(*cobra.Command, []string) error {
		options, err := config.Load(cmd.Flags(), false)
		if err != nil {
			return err
		}
		d := &doctor{options: options}
		mounts := d.checkFUSE()
		d.checkKey()
		d.checkHugePages()
		hasPort := d.checkDevices()
		d.checkMemlock(hasPort)
		if mounts && hasPort {
			d.check("rdma transfer", d.trial("verbs", 2, transfer), "a put and a get crossed the port and came back whole")
		}
		table(os.Stdout, d.rows)
		if d.failed {
			return &exit{status: 1}
		}
		return nil
	}
	return cmd
}

func (d *doctor) checkFUSE() bool {
	device, err := fuseloop.OpenDevice()
	if !d.check("fuse", err, "/dev/fuse opens") {
		return false
	}
	_ = unix.Close(device)
	if path, err := fuseloop.Fusermount(); err != nil && os.Geteuid() == 0 {
		d.note("fusermount", "%v", err)
	} else if !d.check("fusermount", err, path) {
		return false
	}
	var status shmemfs.Status
	err = d.trial("shm", 1, func(dirs []string) (err error) {
		status, _, err = readStatus(dirs[0])
		return err
	})
	if !d.check("mount", err, "a job mounts and unmounts") {
		return false
	} else if status.Passthrough {
		d.ok("passthrough", "pe/ files of this host run at the speed of tmpfs")
	} else {
		d.note("passthrough", "off, since %s: use `sudo mount -t shmemfs`, or the files in ptr/, for that speed", status.PassthroughReason)
	}
	return true
}

// trial mounts a small job on this host, and takes it down again.
func (d *doctor) trial(transport string, npes int, try func(dirs []string) error) error {
	base := config.Defaults()
	o := d.options
	base.Device, base.GIDIndex, base.PKey, base.SL, base.Connect = o.Device, o.GIDIndex, o.PKey, o.SL, o.Connect
	base.Size, base.Transports = trialBytes, []string{transport}
	specs, err := localSpecs(base, npes)
	if err != nil {
		return err
	}
	var dirs []string
	for _, spec := range specs {
		dir, err := os.MkdirTemp("", "shmemfs-doctor")
		if err != nil {
			return err
		}
		defer func() { _ = os.Remove(dir) }()
		spec.Dir, err = resolve(dir)
		if err != nil {
			return err
		}
		spec.LocalPE = 0 // so that both take the same port
		if err := supervise.Background(spec, func(string) {}); err != nil {
			return err
		}
		defer func() { _ = fuseloop.Unmount(spec.Dir) }()
		dirs = append(dirs, spec.Dir)
	}
	return try(dirs)
}

const trialBytes = 256 << 10

func transfer(dirs []string) error {
	sent := make([]byte, trialBytes)
	_, _ = rand.Read(sent)
	if err := os.WriteFile(filepath.Join(dirs[0], "pe/1/heap"), sent, 0); err != nil {
		status, _, _ := readStatus(dirs[0])
		for _, pe := range status.PEs[min(1, len(status.PEs)):] {
			err = errors.New(pe.Reason)
		}
		return err
	}
	for _, dir := range dirs {
		if got, err := os.ReadFile(filepath.Join(dir, "pe/1/heap")); err != nil {
			return err
		} else if !bytes.Equal(got, sent) {
			return errors.New("the bytes changed on the way: do not use this port")
		}
	}
	return nil
}

func (d *doctor) checkKey() {
	path := d.options.Key
	if path == "" {
		path = config.DefaultKey()
		if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
			d.ok("key", "%s will be made at first use; for several hosts run `shmemfs keygen` and copy it to each", path)
			return
		}
	}
	_, err := keyxchg.ReadKey(path)
	d.check("key", err, path+" is valid and private")
}

func (d *doctor) checkHugePages() {
	page, free := heap.ReservedPages()
	if need := (d.options.Size + page - 1) / max(page, 1); page > 0 && free < need {
		d.note("reserved pages", "%d are free; for hugepages=reserved, add %d to `sysctl vm.nr_hugepages`", free, need-free)
	} else if page > 0 {
		d.ok("reserved pages", "%d of %s are free", free, units.FormatSize(page))
	}
	probe, err := heap.New("probe", max(page, 2<<20), nil)
	if err == nil {
		err = probe.MakeTransparent()
		probe.Close()
	}
	if err != nil {
		d.note("transparent pages", "off; for hugepages=transparent, %s", heap.TransparentCure)
	} else {
		d.ok("transparent pages", "segments can have them")
	}
}

func (d *doctor) checkDevices() bool {
	ports, err := rdma.Discover()
	if len(ports) == 0 && !rdma.KernelHasDevices() {
		d.note("devices", "there is no RDMA device, so other hosts are reached over TCP; if there should be one, load its driver and `modprobe ib_uverbs`")
		return false
	}
	var rails []rdma.Choice
	if err == nil && len(ports) == 0 {
		err = errors.New("libibverbs has no driver for the kernel's devices: run `modprobe ib_uverbs`, and install ibverbs-providers")
	} else if err == nil {
		rails, err = rdma.Choose(ports, daemon.Wishes(d.options, 0))
	}
	return d.check("devices", err, fmt.Sprint(rails))
}

func (d *doctor) checkMemlock(matters bool) {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	need := d.options.Size + rdma.BufferBytes
	if err != nil || os.Geteuid() == 0 || limit.Cur >= uint64(need) {
		d.check("memlock", err, "RDMA may lock a heap of "+units.FormatSize(d.options.Size))
		return
	}
	problem := rdma.MemlockProblem(need, int64(limit.Cur))
	if matters {
		d.check("memlock", problem, "")
	} else {
		d.note("memlock", "%v", problem)
	}
}
