"""However a lock is released, the next holder sees the pipelined puts made under it, and can have it at once."""
import fcntl
import mmap
import subprocess
import sys

from lib import *

HOLDER = """
import fcntl, os, sys
mount, kind, way = sys.argv[1:]
lock = getattr(fcntl, kind)
locked, pipelined = os.open(mount + "/pe/2/heap", os.O_RDWR), os.open(mount + "/pe/1/heap", os.O_RDWR | os.O_NONBLOCK)
os.pread(pipelined, 1, 0)
lock(locked, fcntl.LOCK_EX)
print(flush=True); input()
os.pwrite(pipelined, b"new", 0)
print(flush=True)
{"unlock": lambda: lock(locked, fcntl.LOCK_UN), "downgrade": lambda: lock(locked, fcntl.LOCK_SH), "close": lambda: os.close(locked),
 "exit": lambda: os._exit(0), "kill": lambda: os.kill(os.getpid(), 9)}[way]()
input()
"""
memory, owner = mmap.mmap(rw(f"{M[1]}/ptr/self/heap"), 0), status(M[1])["daemon"]["pid"]


def next_holder_sees(kind):
    with open(f"{M[2]}/self/heap", "r+b", 0) as file:
        getattr(fcntl, kind)(file, fcntl.LOCK_SH)
        return memory[:3]


# The lock is on PE 2, and the data goes to PE 1, whose daemon is paused for longer than a killed process is waited for.
for kind in "flock", "lockf":
    for way in "unlock", "downgrade", "close", "exit", "kill":
        memory[:3] = b"old"
        with subprocess.Popen([sys.executable, "-c", HOLDER, M[0], kind, way], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as holder:
            same(holder.stdout.readline(), b"\n")
            with paused(owner):
                seen = background(next_holder_sees, kind)
                holder.stdin.write(b"\n")
                same(holder.stdout.readline(), b"\n")
                time.sleep(0.8 if way == "kill" else 0.1)
            same((kind, way, seen.result(10 * SLOWDOWN)), (kind, way, b"new"))
            holder.kill()

# When close has returned, the lock is gone for every PE.
for kind in fcntl.flock, fcntl.lockf:
    for _ in range(max(scaled(300), 10)):
        for mount in M[1], M[0], M[2]:
            fd = rw(f"{mount}/pe/0/heap")
            kind(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.close(fd)
