package main

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"shmemfs/config/units"
)

const benchBytes = 16 << 20

func benchCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "bench [-d DIR]", Short: "Measure gets, puts and atomics against a live job, in a segment of its own", Args: cobra.NoArgs}
	mount := mountFlag(cmd)
	peer := cmd.Flags().Int("pe", -1, "the `PE` to measure against (default the next one)")
	each := cmd.Flags().Duration("time", 300*time.Millisecond, "the `time` to spend on each figure")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		dir, err := mount.find()
		if err != nil {
			return err
		}
		status, _, err := readStatus(dir)
		if err != nil {
			return err
		}
		if !cmd.Flags().Changed("pe") {
			*peer = (status.MyPE + 1) % status.NPEs
		} else if *peer < 0 || *peer >= status.NPEs {
			return fmt.Errorf("--pe %d is out of range for npes=%d", *peer, status.NPEs)
		}
		control, err := openCtl(dir)
		if err != nil {
			return err
		}
		defer func() { _ = control.Close() }()
		ctx, stop := signal.NotifyContext(cmd.Context(), unix.SIGINT, unix.SIGTERM) // so that the segment is freed
		defer stop()
		name := fmt.Sprintf(".bench-%.8s", rand.Text())
		if err := converse(control, bytes.NewReader(fmt.Appendf(nil, "alloc %s %d\n", name, benchBytes))); err != nil {
			return err
		}
		b := bench{dir: dir, path: fmt.Sprintf("pe/%d/%s", *peer, name), control: control, each: *each, interrupted: ctx.Err}
		return errors.Join(b.run(*peer), os.Remove(filepath.Join(dir, "all", name)))
	}
	return cmd
}

type bench struct {
	dir, path   string
	control     *os.File
	each        time.Duration
	interrupted func() error
}

// run prints each row as it is measured.
func (b bench) run(peer int) error {
	file, err := os.OpenFile(filepath.Join(b.dir, b.path), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	data, back := make([]byte, benchBytes), make([]byte, benchBytes)
	_, _ = rand.Read(data)
	if _, err := file.WriteAt(data, 0); err != nil {
		return err
	}
	status, _, err := readStatus(b.dir)
	if err != nil {
		return err
	}
	fmt.Printf("PE %d to PE %d over %s (%s)\n\n", status.MyPE, peer, status.PEs[peer].Transport, status.PEs[peer].Reason)
	fmt.Printf("%-5s %9s %12s %10s %12s %10s\n", "", "SIZE", "GET us", "GET MB/s", "PUT us", "PUT MB/s")
	sizes := []int64{8, 512, 4 << 10, 64 << 10, 1 << 20, benchBytes}
	for i, size := range sizes {
		get, getErr := b.measure(size, func(off int64) (int, error) { return file.ReadAt(back[off:][:size], off) })
		put, putErr := b.measure(size, func(off int64) (int, error) { return file.WriteAt(data[off:][:size], off) })
		if err := errors.Join(getErr, putErr); err != nil {
			return err
		}
		fmt.Printf("[%d/%d] %9s %12.1f %10.1f %12.1f %10.1f\n", i+1, len(sizes), units.FormatSize(size), get, float64(size)/get, put, float64(size)/put)
	}
	if !bytes.Equal(back, data) {
		return errors.New("the bytes that came back differ from those that were put")
	}
	line := fmt.Appendf(nil, "fetch_add %s 0 1\n", b.path)
	atomic, err := b.measure(8, func(int64) (int, error) {
		if _, err := b.control.Write(line); err != nil {
			return 0, err
		}
		return b.control.Read(back[:64])
	})
	if err == nil {
		fmt.Printf("\nfetch_add: %.1f us\n", atomic)
	}
	return err
}

// measure returns the mean microseconds of an operation, at offsets that walk through the segment.
func (b bench) measure(size int64, operation func(off int64) (int, error)) (float64, error) {
	start, count := time.Now(), int64(0)
	for ; count == 0 || time.Since(start) < b.each; count++ {
		if _, err := operation(count * size % benchBytes); err != nil {
			return 0, err
		}
	}
	return time.Since(start).Seconds() * 1e6 / float64(count), b.interrupted()
}
