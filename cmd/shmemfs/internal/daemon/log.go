package daemon

import (
	"fmt"
	"io"
	"log/slog"
	"log/syslog"
	"os"
)

func (p *PE) openLog() error {
	where, level := p.spec.Log, slog.LevelInfo
	if where == "" && p.spec.Foreground {
		where, level = "stderr", slog.LevelWarn
	}
	if p.spec.Debug {
		level = slog.LevelDebug
	}
	var sink io.Writer
	var err error
	switch where {
	case "stderr":
		sink = os.Stderr
	case "syslog", "":
		sink, err = syslog.New(syslog.LOG_DAEMON|syslog.LOG_NOTICE, "shmemfs")
		if err != nil && where == "" {
			sink, err, where = io.Discard, nil, "nowhere, since this host has no syslog: set log= to a file"
		} else {
			where = "syslog"
		}
	default:
		sink, err = os.OpenFile(where, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	}
	if err != nil {
		return fmt.Errorf("log=%s: %w", where, err)
	}
	p.detail("log", "%s", where)
	p.Log = slog.New(slog.NewTextHandler(sink, &slog.HandlerOptions{Level: level})).With("job", p.spec.Job, "my_pe", p.spec.PE)
	return nil
}
