// Package daemon puts one PE together from its options: memory, transports, job and mount.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"

	"shmemfs/config"
	"shmemfs/fs"
	"shmemfs/job"
	"shmemfs/job/peer"
	"shmemfs/keyxchg"
)

// Spec is everything that a PE is made from. Its Options have their PE and NPEs.
type Spec struct {
	config.Options
	Source     string // as the mount table shows it
	Dir        string
	Job        string
	Rendezvous keyxchg.Rendezvous
	Secret     string // a key that is in no file, or ""
	LocalPE    int
}

// HasBacking reports whether the heap is a file or a System V segment that the user named.
func (s Spec) HasBacking() bool { return s.Backing != "" || s.SysV != config.Unset }

// PE is a mounted PE.
type PE struct {
	Job   *job.Job
	Mount *fs.Mount
	Log   *slog.Logger
	// Warnings say what the user might not expect, such as a transport that cannot be used.
	Warnings []string

	spec    Spec
	keyFile string
	undo    []func()
	discard func() // removes a backing file that this PE made; only Abandon calls it

	mu      sync.Mutex
	details map[string]string
}

// Start mounts a PE, which has yet to Join. If it fails, it leaves nothing.
func Start(spec Spec) (_ *PE, err error) {
	// A goroutine that polls occupies one of Go's GOMAXPROCS slots, so add some for the other goroutines.
	const spareThreads = 6
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + spareThreads)
	for _, name := range []*string{&spec.Backing, &spec.Log} {
		*name = strings.ReplaceAll(*name, "%p", strconv.Itoa(spec.PE))
	}
	p := &PE{spec: spec, details: map[string]string{}, discard: func() {}}
	defer func() {
		if err != nil {
			p.Abandon()
		}
	}()
	if err := p.openLog(); err != nil {
		return nil, err
	}
	if err := p.startJob(); err != nil {
		return nil, err
	}
	if err := p.mount(); err != nil {
		return nil, err
	}
	if err := p.serveMetrics(); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *PE) detail(name, format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.details[name] = fmt.Sprintf(format, args...)
}

func (p *PE) warn(format string, args ...any) {
	p.Warnings = append(p.Warnings, fmt.Sprintf(format, args...))
	if p.details["log"] != "stderr" { // the caller prints warnings on standard error, so they would show twice
		p.Log.Warn(p.Warnings[len(p.Warnings)-1])
	}
}

func (p *PE) readKey() (keyxchg.Key, error) {
	if key, ok := keyxchg.ParseKey(p.spec.Secret); ok {
		return key, nil
	}
	p.keyFile = p.spec.Key
	if p.keyFile == "" {
		p.keyFile = config.DefaultKey()
		if err := keyxchg.EnsureKey(p.keyFile); err != nil {
			return keyxchg.Key{}, fmt.Errorf("cannot make the key file (%w): name one with key=", err)
		}
	}
	return keyxchg.ReadKey(p.keyFile)
}

func (p *PE) startJob() error {
	spec := p.spec
	key, err := p.readKey()
	if err != nil {
		return err
	}
	fabric := p.chooseFabric()
	memory, err := p.makeMemory(fabric.rails)
	if err != nil {
		return err
	}
	transports, unavailable, err := p.makeTransports(fabric, memory.Heap)
	if err != nil {
		return err
	}
	p.Job, err = job.New(peer.Config{
		Terms: keyxchg.Terms{Job: spec.Job, NPEs: spec.NPEs, Size: memory.Heap.Size()},
		PE:    spec.PE, Key: key, Rendezvous: spec.Rendezvous, Listen: spec.Listen, Replace: spec.Replace, Timeout: spec.Timeout, Spin: spec.Spin,
		Log: p.Log, Transports: transports, Unavailable: unavailable,
	}, memory)
	if err == nil {
		p.undo = append(p.undo, func() {
			if err := memory.Heap.Sync(); err != nil {
				p.Log.Error("the backing file could not be written back", "error", err)
			}
			p.Job.Close()
		})
	}
	return err
}

func (p *PE) mount() (err error) {
	spec := p.spec
	options := fs.Options{
		Source: spec.Source, Dir: spec.Dir, ReadOnly: spec.ReadOnly, AllowOther: spec.AllowOther, NoExec: spec.NoExec,
		UID: uint32(or(spec.UID, os.Geteuid())), GID: uint32(or(spec.GID, os.Getegid())), Mode: uint32(or(spec.Mode, defaultMode(spec.Options))),
		Spin: spec.Spin, Log: p.Log,
		Details: func() map[string]string {
			p.mu.Lock()
			defer p.mu.Unlock()
			return maps.Clone(p.details)
		},
	}
	p.detail("spin", "%v", spec.Spin)
	p.detail("timeout", "%v", spec.Timeout)
	p.Mount, err = fs.New(p.Job, options)
	if err != nil {
		return err
	}
	p.undo = append(p.undo, func() {
		// Leaving comes first because it closes connections. At the descriptor limit, fusermount could not start otherwise.
		p.Job.Peers.Leave()
		if err := p.Mount.Detach(); err != nil {
			p.Log.Error("cannot unmount", "dir", spec.Dir, "error", err)
		}
		p.Mount.Close()
	})
	return nil
}

// or returns an option's value, or fallback if it is not set.
func or(value, fallback int) int {
	if value == config.Unset {
		return fallback
	}
	return value
}

// defaultMode lets in whoever the options name: a user, a group, or with allow_other alone, everyone.
func defaultMode(o config.Options) int {
	switch {
	case o.GID != config.Unset:
		return 0o660
	case o.AllowOther && o.UID == config.Unset:
		return 0o666
	}
	return 0o600
}

// Join enters the job. With the bg option it keeps trying until ctx ends, and otherwise for the timeout.
func (p *PE) Join(ctx context.Context) error {
	if !p.spec.Background {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, p.spec.Timeout)
		defer cancel()
	}
	err := p.Job.Join(ctx)
	if errors.Is(err, keyxchg.ErrWrongKey) {
		return fmt.Errorf("%w: copy the key file from PE 0's host to %s", err, cmp.Or(p.keyFile, "this one"))
	} else if err == nil {
		p.Log.Info("joined", "dir", p.spec.Dir)
	}
	return err
}

// Close unmounts, leaves the job and frees everything.
func (p *PE) Close() {
	for _, undo := range slices.Backward(p.undo) {
		undo()
	}
	p.undo = nil
}

// Abandon closes a PE that failed to start. Unlike Close, it also removes a backing file that the PE made.
func (p *PE) Abandon() {
	p.Close()
	p.discard()
}
