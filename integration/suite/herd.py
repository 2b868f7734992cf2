"""Simultaneous lookups of one path must take linear time, whatever the threads go on to do with it."""
import threading

from lib import *

THREADS, DAEMON = 400, status(M[0])["daemon"]["pid"]


def replies():
    """The daemon writes once for each reply. Unlike time, their number does not depend on the machine's load."""
    with open(f"/proc/{DAEMON}/io") as file:
        return int(dict(line.split(":") for line in file)["syscw"])


def herd(action, path):
    gate, before = threading.Barrier(THREADS), replies()
    results = together(*[lambda: (gate.wait(), action(path))[1]] * THREADS)
    each = (replies() - before) / THREADS
    print(f"{each:.1f} replies for each thread on {path}")
    assert each < 30, f"{each} replies for each thread on {path}"
    return results


for path in "ctl", "status", "pe/0/heap", "pe/1/heap", "all/heap":
    for fd in herd(lambda path: os.open(path, os.O_RDONLY), f"{M[0]}/{path}"):
        os.close(fd)
same(set(herd(os.path.getsize, f"{M[0]}/pe/1/heap")), {HEAP})

# This uses no node at all, so nothing tells the daemon that a thread has got through.
same(set(herd(lambda path: os.access(path, os.F_OK), f"{M[0]}/ctl")), {True})

# Each open must still have an inode of its own, or one blocked line would hold up all the others.
waiters = [background(ctl, "wait pe/0/heap 0 eq 1") for ctl in herd(lambda _: Ctl(M[0]), f"{M[0]}/ctl")[:50]]
time.sleep(0.1)
Ctl(M[0])("set pe/0/heap 0 1")
for waiter in waiters:
    waiter.result(timeout=15)
