// Package cluster starts real jobs of the built binary, for the tests and the benchmarks.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

const workVariable = "CLUSTER_WORK"

// Work is a directory that every user can enter, with the binaries in bin/. It is ""
// outside the sandbox.
func Work() string { return os.Getenv(workVariable) }

// Root is the top of the source tree.
func Root() string { return os.Getenv("CLUSTER_ROOT") }

// The sandbox has its own processes, mounts and network, so nothing that runs in it can
// outlast it or reach another host. bash stays as its init, to reap daemons.
const setUp = `set -e
ip link set lo up
# Hide the private copies of the host's own mounts, which shmemfs status would find.
findmnt -ln -t fuse.shmemfs -o TARGET | while read -r dir; do umount -lci "$dir" || :; done
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs -o mode=755 tmpfs "$CLUSTER_WORK/private"
cd "$CLUSTER_WORK/private"
mknod -m 666 fuse c 10 229
mount --bind fuse /dev/fuse
for dir in /usr/sbin /usr/bin /usr/local /usr/share /etc /var/lib/dpkg /var/log; do
	mkdir -p "upper$dir" "scratch$dir"
	mount -t overlay -o "lowerdir=$dir,upperdir=$PWD/upper$dir,workdir=$PWD/scratch$dir" overlay "$dir"
done
cd "$OLDPWD"
"$@"
exit`

// Enter runs this program again inside a sandbox, and exits with its status. Inside, it
// returns. prepare runs first, while there is still a network.
func Enter(prepare func(work string) error) {
	if Work() != "" {
		return
	}
	status, err := enter(prepare)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
	os.Exit(status)
}

func enter(prepare func(work string) error) (int, error) {
	if os.Geteuid() != 0 {
		return 1, errors.New("this needs root, for namespaces and mounts: run it through make, which uses sudo")
	}
	settings, err := exec.Command("go", "env", "GOMOD", "GOCACHE", "GOMODCACHE").Output()
	if err != nil {
		return 1, err
	}
	paths := strings.Split(string(settings), "\n") // the caches are pinned, since scripts get a HOME of their own
	work, err := os.MkdirTemp("", "shmemfs-work")
	if err != nil {
		return 1, err
	}
	defer func() { _ = os.RemoveAll(work) }()
	err = errors.Join(os.Chmod(work, 0o755), os.Mkdir(work+"/private", 0o755),
		os.Setenv("CLUSTER_ROOT", filepath.Dir(paths[0])), os.Setenv("GOCACHE", paths[1]), os.Setenv("GOMODCACHE", paths[2]))
	if err == nil {
		err = errors.Join(Usual.buildIn(work), prepare(work))
	}
	self, selfErr := os.Executable()
	if err = errors.Join(err, selfErr); err != nil {
		return 1, err
	}
	args := []string{"--mount", "--net", "--ipc", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", setUp, "sandbox", self}
	inside := exec.Command("unshare", append(args, os.Args[1:]...)...)
	inside.Env = append(os.Environ(), workVariable+"="+work, "PATH="+work+"/bin:/usr/sbin:/usr/bin:"+os.Getenv("PATH"), "XDG_CONFIG_HOME="+work+"/config")
	inside.Stdout, inside.Stderr, inside.SysProcAttr = os.Stdout, os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := inside.Run(); inside.ProcessState == nil {
		return 1, err
	}
	return inside.ProcessState.ExitCode(), nil
}

// Nobody is the user of whatever must work without root.
const Nobody = 65534

// Script is a bash script, which stops at its first error.
type Script struct {
	Text   string
	Env    []string
	AsUser bool
	Limit  time.Duration // 0 for a minute
}

// Run returns the script's output. At its limit it is killed, with its children.
func (s Script) Run() (string, error) {
	if s.Limit == 0 {
		s.Limit = time.Minute
	}
	ctx, cancel := context.WithTimeout(context.Background(), s.Limit)
	defer cancel()
	const preamble = `set -Eeuo pipefail; shopt -s inherit_errexit; trap 'echo "failed ($?) at ${BASH_SOURCE[0]:-script}:$LINENO: $BASH_COMMAND" >&2' ERR; `
	cmd := exec.CommandContext(ctx, "bash", "-c", preamble+s.Text)
	cmd.Dir, cmd.Env, cmd.WaitDelay = "/", append(append(os.Environ(), "LC_ALL=C"), s.Env...), time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Credential: credential(s.AsUser)}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	var output Output
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := cmd.Start(); err != nil {
		return "", err
	}
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	select {
	case err := <-ended:
		if err != nil && !errors.Is(err, exec.ErrWaitDelay) {
			return output.String(), fmt.Errorf("%w\n%s", errors.Join(err, ctx.Err()), output.String())
		}
		return output.String(), nil
	case <-time.After(s.Limit + 5*time.Second):
		return output.String(), fmt.Errorf("it hangs, and cannot be killed\n%s", output.String())
	}
}

func credential(asUser bool) *syscall.Credential {
	if asUser {
		return &syscall.Credential{Uid: Nobody, Gid: Nobody}
	}
	return nil
}

// Output is what a process has printed so far.
type Output struct {
	mu   sync.Mutex
	text strings.Builder
}

func (o *Output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *Output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

// Hosts is how many network namespaces there are at least, all on one bridge.
const Hosts = 16

// HostName is the namespace of a host, and HostAddress its address.
func HostName(host int) string { return fmt.Sprint("host", host) }

// HostAddress lies in the range that is set aside for tests of networks.
func HostAddress(host int) string { return fmt.Sprint("198.18.0.", host+1) }

// MakeHosts makes the first Hosts namespaces, unless they exist.
func MakeHosts() error { return makeHosts(Hosts) }

var made struct {
	sync.Mutex
	hosts int
}

// makeHosts makes sure of at least that many namespaces, and never fewer than Hosts.
func makeHosts(count int) error {
	made.Lock()
	defer made.Unlock()
	var text string
	if made.hosts == 0 {
		text = "ip link add bridge0 type bridge; ip link set bridge0 up; ip address add 198.18.0.254/24 dev bridge0\n"
	}
	for ; made.hosts < max(count, Hosts); made.hosts++ {
		text += fmt.Sprintf(`ip netns add %[1]s; ip link add %[1]s type veth peer name eth0 netns %[1]s; ip link set %[1]s master bridge0 up
			printf 'link set lo up\nlink set eth0 up\naddress add %[2]s/24 dev eth0\n' | ip -n %[1]s -batch -
		`, HostName(made.hosts), HostAddress(made.hosts))
	}
	if text == "" {
		return nil
	}
	_, err := Script{Text: text}.Run()
	return err
}
