"""A client that the daemons cannot see in /proc. It starts them itself, in a PID namespace of their own."""
import subprocess

from lib import *

host = subprocess.Popen(["unshare", "--pid", "--fork", "--kill-child", "bash", "-ec", """
    for pe in 0 1; do
        unshare --mount --propagation unchanged bash -c 'mount --make-private /proc; mount -t proc proc /proc; exec "$@"' - \\
            shmemfs mount sidecar$CLIENT ${DIRS:pe:1} -o foreground,pe=$pe,npes=2,size=1m,transport=tcp &
    done
    wait"""], env={**os.environ, "DIRS": "ab", "CLIENT": str(os.getpid())})


def children(pid):
    with open(f"/proc/{pid}/task/{pid}/children") as file:
        return [int(child) for child in file.read().split()]


def finishes(process, seconds):
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


try:
    eventually(lambda: os.path.exists("a/status") and os.path.exists("b/status"))
    os.close(rw("a/pe/1/heap"))
    peer = children(children(host.pid)[0])[1]

    # A close that waits for pipelined puts is slow, but no signal has come.
    put = rw("a/pe/1/heap", os.O_NONBLOCK)
    os.pwrite(put, b"connect", 0)
    os.fsync(put)
    with paused(peer):
        os.pwrite(put, b"landed!", 0)
        closing = background(os.close, put)
        time.sleep(1.2)
        assert not closing.done(), f"close ended early: {closing.exception()}"
    closing.result()
    with open("b/self/heap", "rb") as file:
        same(file.read(7), b"landed!")

    # Whatever it is blocked in, it can be killed.
    with paused(peer):
        commands = ["echo barrier > a/ctl", "echo wait pe/0/heap 0 eq 1 > a/ctl", "echo add pe/1/heap 8 1 > a/ctl", "printf x > a/pe/1/heap"]
        blocked = [subprocess.Popen(["sh", "-c", command]) for command in commands]
        time.sleep(0.3)
        same([process.poll() for process in blocked], [None] * len(commands))
        for process in blocked:
            process.kill()
        same([finishes(process, 2) for process in blocked], [True] * len(commands))
finally:
    host.kill()
    host.wait()
