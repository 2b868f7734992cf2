package supervise

import (
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"
)

// Exit statuses of `run`'s own, as env(1) and the shells have them.
const (
	StatusFailed        = 125
	statusCannotExecute = 126
	statusNotFound      = 127
	statusSignalled     = 128
)

var (
	endingSignals    = []os.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT}
	forwardedSignals = append([]os.Signal{unix.SIGUSR1, unix.SIGUSR2}, endingSignals...)
)

// signalStatus is the exit status that shells give to a process that the signal killed.
func signalStatus(s os.Signal) int { return statusSignalled + int(s.(syscall.Signal)) }

// notifyForwarded leaves alone what the caller ignores, as nohup does, so that commands ignore it too.
func notifyForwarded() chan os.Signal {
	signals := make(chan os.Signal, 16)
	for _, s := range forwardedSignals {
		if !signal.Ignored(s) {
			signal.Notify(signals, s)
		}
	}
	return signals
}
