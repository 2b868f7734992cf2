"""A lock taken through a new open file is not ended by the close of the one before it.

The kernel names such a lock's owner by the open file's address, which the next open is likely to get again.
"""
import fcntl
import os
import struct

from lib import M, rw, scaled, together

holders = []


def flock(fd):
    fcntl.flock(fd, fcntl.LOCK_EX)


def open_file_lock(fd):
    fcntl.fcntl(fd, fcntl.F_OFD_SETLKW, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))


def take_turns(mount, lock):
    for _ in range(scaled(200)):
        fd = rw(f"{mount}/pe/1/heap")
        try:
            lock(fd)
            holders.append(mount)
            os.pread(fd, 1, 0)
            os.stat(f"{mount}/status")
            seen = list(holders)
            holders.remove(mount)
        finally:
            os.close(fd)
        assert seen == [mount], f"{seen} held the {lock.__name__} at once"


for lock in flock, open_file_lock:
    together(*[lambda mount=mount: take_turns(mount, lock) for mount in M])
