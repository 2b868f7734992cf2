"""PE 1 is stopped until PE 0 gives it up, which ends the locks that PE 0's programs held there."""
import fcntl

from lib import *

EXCLUSIVE = fcntl.LOCK_EX | fcntl.LOCK_NB
Ctl(M[0])("alloc released 4096\nalloc whole 4096\nalloc ranged 4096\nalloc closed 4096")
released, whole, ranged, closed = (rw(f"{M[0]}/pe/1/{name}") for name in ("released", "whole", "ranged", "closed"))
fcntl.lockf(released, EXCLUSIVE, 8, 100)
fcntl.lockf(released, fcntl.LOCK_UN, 8, 100)
fcntl.flock(whole, EXCLUSIVE)
fcntl.lockf(whole, EXCLUSIVE, 8, 200)
fcntl.lockf(whole, fcntl.LOCK_UN)  # which leaves the flock
fcntl.lockf(ranged, EXCLUSIVE, 8, 300)
fcntl.lockf(closed, EXCLUSIVE, 8, 0)

with paused(status(M[1])["daemon"]["pid"]):
    eventually(lambda: status(M[0])["pes"][1]["state"] == "down")
eventually(all_are_up)

with open(f"{M[1]}/self/whole", "r+b", 0) as rival, open(f"{M[1]}/self/ranged", "r+b", 0) as range_rival:
    fcntl.flock(rival, fcntl.LOCK_EX)
    fcntl.lockf(range_rival, fcntl.LOCK_EX, 8, 300)
    same(os.pread(released, 1, 0), b"\0")
    for _ in range(2):  # reporting the loss does not clear it
        for fd in whole, ranged:
            with raises("EHOSTDOWN"):
                os.pwrite(fd, b"x", 300)
            with raises("EHOSTDOWN"):
                os.pread(fd, 1, 300)
        with raises("EHOSTDOWN"):
            fcntl.flock(whole, EXCLUSIVE)
        with raises("EHOSTDOWN"):
            fcntl.lockf(ranged, EXCLUSIVE, 8, 400)
    fcntl.lockf(ranged, fcntl.LOCK_UN, 8, 400)  # nor does unlocking another range
    with raises("EHOSTDOWN"):
        os.pwrite(ranged, b"x", 300)
    same([os.pread(file.fileno(), 1, 300) for file in (rival, range_rival)], [b"\0"] * 2)

# Unlocking reports the loss once, and then all is as it was.
for fd, lock in (whole, lambda how: fcntl.flock(whole, how)), (ranged, lambda how: fcntl.lockf(ranged, how, 8, 300)):
    with raises("EHOSTDOWN"):
        lock(fcntl.LOCK_UN)
    lock(fcntl.LOCK_UN)
    lock(EXCLUSIVE)
    same(os.pwrite(fd, b"x", 300), 1)

with contextlib.suppress(OSError):  # close may report the loss too
    os.close(closed)
again = rw(f"{M[0]}/pe/1/closed")
fcntl.lockf(again, EXCLUSIVE, 8, 0)
same(os.pwrite(again, b"x", 0), 1)
