package proc

import (
	"bytes"
	"strconv"

	"golang.org/x/sys/unix"
)

// Stat is a thread's stat file, held open. The data path reads it again and again, so unlike
// procfs it allocates nothing.
type Stat struct {
	fd     int
	buffer [1024]byte
}

// Stat opens the file. If that fails, CPU gives -1.
func (t Thread) Stat() *Stat {
	fd, _ := unix.Open(t.path("stat"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	return &Stat{fd: fd}
}

// Close closes the file. s may be nil.
func (s *Stat) Close() {
	if s != nil {
		_ = unix.Close(s.fd)
	}
}

// CPU is where the thread last ran, or -1 if it has gone.
func (s *Stat) CPU() int {
	const nameField, cpuField = 2, 39 // as proc_pid_stat(5) numbers them
	n, _ := unix.Pread(s.fd, s.buffer[:], 0)
	text, number := s.buffer[:max(n, 0)], nameField
	afterName := text[bytes.LastIndexByte(text, ')')+1:] // the name may hold spaces and parentheses
	for value := range bytes.FieldsSeq(afterName) {
		number++
		if number == cpuField {
			cpu, _ := strconv.Atoi(string(value))
			return cpu
		}
	}
	return -1
}
