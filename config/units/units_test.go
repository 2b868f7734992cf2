package units

import (
	"syscall"
	"testing"

	"shmemfs/internal/errno"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int64{
		"0": 0, "010": 10, "20m": 20971520, "3.1M": 3250586, ".5m": 524288, "1.K": 1024, "010k": 10240, "2 GiB": 2 << 30, "1tb": 1 << 40,
		"0x1b": 27, "0X10k": 16384, "5b": 5, "9223372036854775807": 1<<63 - 1,
	} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("%q: got %d, %v, want %d", text, got, err, want)
		}
	}
	for text, want := range map[string]syscall.Errno{
		"": syscall.EINVAL, "k": syscall.EINVAL, "1.5": syscall.EINVAL, "1e3": syscall.EINVAL, "1,000": syscall.EINVAL, "1p": syscall.EINVAL,
		"-1": syscall.ERANGE, "9223372036854775808": syscall.ERANGE, "8388608t": syscall.ERANGE,
	} {
		if _, err := ParseSize(text); errno.Of(err) != want {
			t.Errorf("%q: got %v, want %v", text, err, want)
		}
	}
}
