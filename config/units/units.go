// Package units reads and writes sizes and durations as people type them.
package units

import (
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"

	"shmemfs/internal/errno"
)

var sizePattern = regexp.MustCompile(`^(?:(0x[0-9a-f]+)|(\d+\.?\d*|\.\d+)) *(?:([kmgt])(?:i?b)?|b)?$`)

// ParseSize reads a number of bytes: decimal or 0x, with k, m, g or t for powers of 1024.
// A fraction of a unit is rounded up. It fails with EINVAL, or ERANGE if negative or too large.
func ParseSize(text string) (int64, error) {
	if n, err := strconv.ParseInt(text, 10, 64); err == nil && n >= 0 {
		return n, nil
	}
	magnitude, negative := strings.CutPrefix(strings.ToLower(strings.TrimSpace(text)), "-")
	parts := sizePattern.FindStringSubmatch(magnitude)
	if parts == nil {
		return 0, errno.New(syscall.EINVAL, "%q is not a number such as 4096, 0x1000 or 4k", text)
	}
	size, _ := new(big.Rat).SetString(parts[1] + parts[2])
	if unit := parts[3]; unit != "" {
		size.Mul(size, big.NewRat(1<<(10*(1+strings.Index("kmgt", unit))), 1))
	} else if !size.IsInt() {
		return 0, errno.New(syscall.EINVAL, "%q is not a whole number", text)
	}
	bytes := new(big.Int).Quo(size.Num(), size.Denom())
	if !size.IsInt() {
		bytes.Add(bytes, big.NewInt(1))
	}
	if negative || !bytes.IsInt64() {
		return 0, errno.New(syscall.ERANGE, "%s is not between 0 and %d", text, int64(math.MaxInt64))
	}
	return bytes.Int64(), nil
}

// FormatSize writes a number of bytes with about three digits.
func FormatSize(bytes int64) string {
	size, unit := float64(bytes), 0
	for ; size >= 1024 && unit < 5; unit++ {
		size /= 1024
	}
	return fmt.Sprintf("%.4g %s", math.Round(size*10)/10, []string{"B", "KiB", "MiB", "GiB", "TiB", "PiB"}[unit])
}

// ParseDuration reads a time such as 500ms or 1m30s. A bare number is seconds.
func ParseDuration(text string) (time.Duration, error) {
	plain := strings.ToLower(strings.ReplaceAll(text, " ", ""))
	d, err := time.ParseDuration(plain)
	if err != nil && strings.Trim(plain, "0123456789.") == "" {
		d, err = time.ParseDuration(plain + "s")
	}
	if err != nil || d < 0 {
		return 0, errno.New(syscall.EINVAL, "%q is not a time such as 500ms, 30s or 2m", text)
	}
	return d, nil
}
