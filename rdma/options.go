package rdma

import (
	"errors"
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/sys/unix"

	"shmemfs/config/units"
)

// Options configure a transport.
type Options struct {
	Rails    []Choice
	Wishes   Wishes // to choose again when a port's tables change
	HeapSize int64  // for saying how much memory must be locked
	Spin     time.Duration
	Timeout  time.Duration
	Log      *slog.Logger
}

// Each rail registers this memory once, however many peers there are.
const (
	flightCount  = 32
	flightBytes  = 128 << 10
	messageCount = 128 // for sending, and as many for receiving
	messageBytes = 4 << 10

	// BufferBytes is the memory that each rail locks beside the segments.
	BufferBytes = flightCount*flightBytes + 2*messageCount*messageBytes
)

// MemlockProblem says that need bytes are over the limit on locked memory, and how to lift that.
func MemlockProblem(need, limit int64) error {
	return fmt.Errorf("RDMA must lock %s of memory, and the memlock limit is %s: run `ulimit -l unlimited`, which `* - memlock unlimited` in /etc/security/limits.conf allows",
		units.FormatSize(need), units.FormatSize(limit))
}

// explain names the limit on locked memory if that is the likely cause of err,
// which the kernel reports as a bare errno. need is in bytes.
func explain(err error, need int64) error {
	var limit unix.Rlimit
	if !errors.Is(err, unix.ENOMEM) && !errors.Is(err, unix.EPERM) || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return err
	}
	return fmt.Errorf("%w (%w)", MemlockProblem(need, int64(limit.Cur)), err)
}
