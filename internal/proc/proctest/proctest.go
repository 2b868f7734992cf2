// Package proctest makes processes whose signals stay pending, as those of a blocked FUSE client do.
package proctest

import (
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// Stopped starts a stopped shell in a session of its own, and returns its pid. It handles SIGALRM,
// SIGINT, SIGTERM and SIGWINCH. If it is killed, it stays a zombie until the test ends.
func Stopped(t testing.TB) int {
	t.Helper()
	shell := exec.Command("sh", "-c", "trap : ALRM INT TERM WINCH; kill -STOP $$")
	shell.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := shell.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = shell.Process.Kill()
		_ = shell.Wait()
	})
	if err := unix.Waitid(unix.P_PID, shell.Process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil); err != nil {
		t.Fatal(err)
	}
	return shell.Process.Pid
}

// Signal sends a signal. After SIGKILL, it waits until the process is a zombie.
func Signal(t testing.TB, pid int, signal syscall.Signal) {
	t.Helper()
	err := unix.Kill(pid, signal)
	if err == nil && signal == unix.SIGKILL {
		err = unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil)
	}
	if err != nil {
		t.Fatal(err)
	}
}
