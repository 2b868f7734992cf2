import mmap
import os
import signal
import subprocess

from lib import *

PAUSE = 0.1 * SLOWDOWN
words = memoryview(mmap.mmap(rw(f"{M[1]}/ptr/self/heap"), 0)).cast("q")


def blocked(script):
    """Starts bash, and returns once it has reached its blocking line, after `add self/heap 8 1`."""
    words[1] = 0
    shell = subprocess.Popen(["bash", "-c", script], cwd=M[1], stderr=subprocess.DEVNULL,
                             preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    eventually(lambda: words[1] == 1)
    time.sleep(PAUSE)
    same(shell.poll(), None)
    return shell


for mount in M[1], M[0]:
    for store in [
        lambda: subprocess.run(f"echo set pe/1/heap 0 7 > {mount}/ctl", shell=True, check=True),
        lambda: os.pwrite(rw(f"{M[2]}/pe/1/heap"), b"\7", 0),
        lambda: words.__setitem__(0, 7),
    ]:
        words[0] = 0
        waiter = blocked(f"echo add self/heap 8 1 > ctl; echo wait pe/1/heap 0 eq 7 > {mount}/ctl")
        store()
        same(waiter.wait(5 * SLOWDOWN), 0)

words[0] = -2
for test, holds in {"eq -2": 1, "ne -2": 0, "lt -1": 1, "lt -2": 0, "le -2": 1, "gt -3": 1, "gt 0": 0, "ge -1": 0,
                    "gt 0 type=u64": 1, "lt 0 type=i32": 1, "eq 0xfffffffe type=u32": 1}.items():
    with contextlib.nullcontext() if holds else raises("ETIMEDOUT"):
        Ctl(M[0])(f"wait pe/1/heap 0 {test} timeout={1 * SLOWDOWN if holds else 0.02}")

# A child's exit, a resized window and a stop do not end a line. Ctrl-C and SIGKILL do, even after those.
for ending in None, signal.SIGINT, signal.SIGKILL:
    words[0] = 0
    waiter = blocked("sleep 0.05 & echo add self/heap 8 1 > ctl; echo wait self/heap 0 eq 1 > ctl")
    for harmless in signal.SIGCHLD, signal.SIGWINCH, signal.SIGSTOP, signal.SIGCONT:
        waiter.send_signal(harmless)
        time.sleep(0.03)
    time.sleep(PAUSE)
    same(waiter.poll(), None)
    if ending:
        waiter.send_signal(ending)
        same(waiter.wait(SLOWDOWN), -ending)
    else:
        words[0] = 1
        same(waiter.wait(5 * SLOWDOWN), 0)

# A child that inherits the descriptor can exit while a line blocks on it.
words[0] = 0
ctl = Ctl(M[1])
waiting = background(ctl, "wait self/heap 0 eq 1")
time.sleep(PAUSE)
subprocess.run(["true"], pass_fds=[ctl.fd], timeout=5 * SLOWDOWN, check=True)
words[0] = 1
waiting.result()

# Python sends a write again after each signal.
alarms = []
signal.signal(signal.SIGALRM, lambda *_: alarms.append(1) or len(alarms) == 5 and words.__setitem__(0, 1))
for buffering in 0, -1:
    words[0] = words[2] = 0
    alarms.clear()
    signal.setitimer(signal.ITIMER_REAL, 0.02 * SLOWDOWN, 0.02 * SLOWDOWN)
    with open(f"{M[0]}/ctl", "wb", buffering) as file:
        rest = b"add pe/1/heap 16 1\nwait pe/1/heap 0 eq 1\nadd pe/1/heap 16 10\n"
        while rest:
            rest = rest[file.write(rest):]
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert len(alarms) >= 5
    same(words[2], 11)

# status says whom a barrier is waiting for.
everyone = lambda *lines: together(*(lambda m=m, line=line: Ctl(m)(line) for m, line in zip(M, lines) if line))
first = background(everyone, "barrier")
eventually(lambda: status(M[0])["collectives"])
report = subprocess.run(["shmemfs", "status", "-d", M[2]], capture_output=True, text=True, check=True).stdout
assert ["barrier", "3", "PE", "1-2"] in [line.split() for line in report.splitlines()], report
everyone(None, "barrier", "barrier")
first.result()


def disagree(mount, line):
    ctl = Ctl(mount)
    with raises("EINVAL"):
        ctl(line)
    assert "disagree" in ctl.reply()


together(*(lambda m=m, line=line: disagree(m, line) for m, line in zip(M, ["barrier a", "barrier a", "barrier b"])))
everyone("broadcast 0 self/heap 1k 16", "BROADCAST 0 self/heap 0x400 16 timeout=1m", "broadcast 0 self/heap 1024 16 pes=0-2")
