package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"shmemfs/fs/ctl"
)

func ctlCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ctl [-d DIR] [LINE]",
		Short:   "Run a ctl line, or those on standard input, and print the replies",
		Long:    "Run a ctl line, or those on standard input, and print the replies. The lines are:\n\n  " + strings.Join(ctl.Usage(), "\n  "),
		Example: "  shmemfs ctl fetch_add pe/0/heap 64 1",
	}
	cmd.Flags().SetInterspersed(false) // so that a value may be negative
	mount := mountFlag(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		dir, err := mount.find()
		if err != nil {
			return err
		}
		file, err := openCtl(dir)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		if len(args) > 0 {
			return converse(file, strings.NewReader(strings.Join(args, " ")+"\n"))
		}
		return converse(file, io.MultiReader(os.Stdin, strings.NewReader("\n")))
	}
	return cmd
}

// openCtl keeps the file out of Go's poller, which would cost requests of its own.
func openCtl(dir string) (*os.File, error) {
	path := filepath.Join(dir, "ctl")
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

func converse(file *os.File, lines io.Reader) error {
	out := bufio.NewWriter(os.Stdout)
	buffer := make([]byte, 64<<10)
	for {
		n, readErr := lines.Read(buffer)
		if n > 0 {
			_, failure := file.Write(buffer[:n])
			if err := errors.Join(printReplies(file, buffer, out), out.Flush()); err != nil {
				return err
			} else if failure != nil {
				return failure
			}
		}
		if errors.Is(readErr, io.EOF) {
			return nil
		} else if readErr != nil {
			return readErr
		}
	}
}

func printReplies(file *os.File, buffer []byte, out io.Writer) error {
	for {
		n, err := file.Read(buffer[:4096])
		if n == 0 {
			return ignoreEOF(err)
		}
		if cause, failed := bytes.CutPrefix(buffer[:n], []byte("error: ")); failed {
			return fmt.Errorf("error: %s", bytes.TrimSpace(cause))
		}
		_, _ = out.Write(buffer[:n]) // Flush reports a failure
	}
}

func ignoreEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
