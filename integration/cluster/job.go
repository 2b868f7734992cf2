package cluster

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"shmemfs/fs"
	"shmemfs/keyxchg"
)

// Path is a way for PEs to reach each other.
type Path struct {
	Name      string
	Transport string // that status must show between PEs 0 and 1
	Options   string
	AsUser    bool
	Hosts     int    // spread the PEs over this many network namespaces; 0 for none
	FirstHost int    // the first of those namespaces
	Binary    Binary // "" for Usual
}

// Job is a set of PEs, each a child process in the foreground.
type Job struct {
	Path
	Source  string
	Dir     string // holds the key, the mounts, and scratch space for scripts
	PEs     []*PE
	options string
}

// PE is one mount.
type PE struct {
	Number  int
	Dir     string
	Options string // beyond the job's
	Moved   int    // how many hosts further on than at first it runs
	Log     *Output
	job     *Job
	process *exec.Cmd
	ended   chan error
}

var jobs atomic.Int32

// NewJob prepares a job without starting it.
func NewJob(path Path, npes int, options string) (*Job, error) {
	dir, err := os.MkdirTemp(Work(), "job")
	if err != nil {
		return nil, err
	}
	number := int(jobs.Add(1))
	j := &Job{Path: path, Dir: dir, Source: fmt.Sprint("job", number)}
	j.options = strings.Join([]string{fmt.Sprintf("foreground,npes=%d,key=%s/key", npes, dir), path.Options, options}, ",")
	if path.Hosts > 0 {
		j.Source, err = fmt.Sprintf("%s:%d/%s", HostAddress(path.FirstHost), 10000+number, j.Source), makeHosts(path.FirstHost+min(path.Hosts, npes))
	}
	owned := []string{dir, dir + "/key"}
	err = errors.Join(err, keyxchg.CreateKey(dir+"/key"), os.Chmod(dir, 0o755))
	for number := range npes {
		pe := &PE{Number: number, Dir: fmt.Sprint(dir, "/mnt", number), Log: new(Output), job: j}
		if path.Transport == "verbs" && !strings.Contains(j.options, "device=") {
			pe.Options = fmt.Sprint("device=rxe", number%2)
		}
		j.PEs, owned, err = append(j.PEs, pe), append(owned, pe.Dir), errors.Join(err, os.Mkdir(pe.Dir, 0o755))
	}
	for i := 0; path.AsUser && i < len(owned); i++ {
		err = errors.Join(err, os.Chown(owned[i], Nobody, Nobody))
	}
	return j, err
}

// Start starts every PE, and waits until each sees all the others.
func (j *Job) Start() error {
	for _, pe := range j.PEs {
		if err := pe.Start(); err != nil {
			return err
		}
	}
	return j.AwaitAll()
}

// AwaitAll waits until each PE sees all the others up.
func (j *Job) AwaitAll() error {
	for _, pe := range j.PEs {
		err := pe.Await(func(s fs.Status) bool {
			for _, peer := range s.PEs {
				if peer.State != keyxchg.Up {
					return false
				}
			}
			return true
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Host is the namespace that the PE runs in, if the path has any.
func (p *PE) Host() int { return p.job.FirstHost + (p.Number+p.Moved)%p.job.Hosts }

// Start starts the PE's process, or starts it again.
func (p *PE) Start() error {
	j := p.job
	binary := cmp.Or(j.Binary, Usual)
	if err := binary.Build(); err != nil {
		return err
	}
	args := []string{filepath.Join(Work(), string(binary)), "mount", j.Source, p.Dir, "-o", fmt.Sprintf("pe=%d,%s,%s", p.Number, j.options, p.Options)}
	if j.AsUser {
		args = append([]string{"setpriv", fmt.Sprint("--reuid=", Nobody), fmt.Sprint("--regid=", Nobody), "--clear-groups"}, args...)
	}
	if j.Hosts > 0 {
		args = append([]string{"nsenter", "--net=/run/netns/" + HostName(p.Host())}, args...)
	}
	process, ended := exec.Command(args[0], args[1:]...), make(chan error, 1)
	process.Stdout, process.Stderr, process.Env = p.Log, p.Log, append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	if err := process.Start(); err != nil {
		return err
	}
	p.process, p.ended = process, ended
	go func() { ended <- process.Wait() }()
	return nil
}

// Pid is the daemon's.
func (p *PE) Pid() int { return p.process.Process.Pid }

// Signal signals the daemon.
func (p *PE) Signal(signal syscall.Signal) { _ = p.process.Process.Signal(signal) }

// Kill kills the daemon, and leaves its mount behind.
func (p *PE) Kill() {
	p.Signal(syscall.SIGKILL)
	_ = p.Wait()
}

// Wait waits for the daemon to end, and fails unless it ended well.
func (p *PE) Wait() error {
	if p.ended == nil {
		return nil
	}
	defer func() { p.ended = nil }()
	select {
	case err := <-p.ended:
		if err != nil {
			return fmt.Errorf("PE %d: %w\n%s", p.Number, err, p.Log)
		}
		return nil
	case <-time.After(20 * time.Second):
		p.Signal(syscall.SIGQUIT)
		err := <-p.ended
		return fmt.Errorf("PE %d did not end by itself: %w\n%s", p.Number, err, p.Log)
	}
}

// Status reads the status file.
func (p *PE) Status() (status fs.Status, err error) {
	var text []byte
	if p.job.AsUser {
		cat := exec.Command("cat", p.Dir+"/status")
		cat.SysProcAttr = &syscall.SysProcAttr{Credential: credential(true)}
		text, err = cat.Output()
	} else {
		text, err = os.ReadFile(p.Dir + "/status")
	}
	if err != nil {
		return status, err
	}
	return status, json.Unmarshal(text, &status)
}

// Await waits until the PE is mounted and its status is as wanted.
func (p *PE) Await(wanted func(fs.Status) bool) error {
	for start := time.Now(); ; time.Sleep(2*time.Millisecond + time.Since(start)/10) {
		status, err := p.Status()
		switch {
		case err == nil && wanted(status):
			return nil
		case len(p.ended) > 0:
			return errors.Join(fmt.Errorf("PE %d ended", p.Number), p.Wait())
		case time.Since(start) > time.Minute:
			return fmt.Errorf("PE %d never reached the state wanted: %v, %+v\n%s", p.Number, err, status.PEs, p.Log)
		}
	}
}

// Script prepares a script to run as the job's user, in a new directory. $M0, $M1 and
// so on are the mounts, and $MOUNTS lists them.
func (j *Job) Script(text string) Script {
	var dirs []string
	env := []string{"TRANSPORT=" + j.Transport, "HOME=" + j.Dir, "TMPDIR=" + j.Dir}
	for _, pe := range j.PEs {
		dirs, env = append(dirs, pe.Dir), append(env, fmt.Sprintf("M%d=%s", pe.Number, pe.Dir))
	}
	return Script{Text: `cd "$(mktemp -d)"; ` + text, Env: append(env, "MOUNTS="+strings.Join(dirs, " ")), AsUser: j.AsUser}
}

// Stop ends every PE with SIGTERM. It fails unless each ends well and takes its mount with it.
func (j *Job) Stop() (err error) {
	for _, pe := range j.PEs {
		if pe.ended != nil {
			pe.Signal(syscall.SIGCONT)
			pe.Signal(syscall.SIGTERM)
		}
	}
	for _, pe := range j.PEs {
		wasRunning := pe.ended != nil
		err = errors.Join(err, pe.Wait())
		if syscall.Unmount(pe.Dir, syscall.MNT_DETACH) == nil && wasRunning {
			err = errors.Join(err, fmt.Errorf("PE %d left its mount behind", pe.Number))
		}
	}
	return errors.Join(err, os.RemoveAll(j.Dir))
}
