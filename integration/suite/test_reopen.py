"""Opening a file again through /proc/PID/fd, as /dev/stdin does, reaches the same inode with no lookup."""
import mmap
import subprocess

from lib import *


def sh(text):
    return subprocess.run(["sh", "-ec", text], check=True, stdout=subprocess.PIPE).stdout


def again(fd, flags):
    return os.open(f"/dev/fd/{fd}", flags)


for pe in 0, 1:
    path = f"{M[0]}/pe/{pe}/heap"
    sh(f"sh -c 'echo hello {pe} > /dev/stdout' > {path}")
    same(sh(f"head -c 7 /dev/stdin < {path}"), b"hello %d" % pe)

    kinds, there = (os.O_RDONLY, os.O_RDWR, os.O_WRONLY | os.O_TRUNC, os.O_RDWR | os.O_NONBLOCK), rw(f"{M[pe]}/self/heap")
    for n, (first, second) in enumerate((first, second) for first in kinds for second in kinds):
        fd = os.open(path, first)
        copy = again(fd, second)
        os.close(fd)  # the copy must not depend on it
        writer = again(copy, os.O_RDWR)
        os.pwrite(writer, b"%8d" % n, 0)
        same(int(os.pread(there, 8, 0)), n)
        os.close(writer)
        os.close(copy)

# A write through all/ is a broadcast, even if the inode was first opened to read this PE's part.
reader = os.open(f"{M[0]}/all/heap", os.O_RDONLY)
os.pwrite(again(reader, os.O_WRONLY), b"everyone", 0)
same([os.pread(rw(f"{m}/self/heap"), 8, 0) for m in M], [b"everyone"] * 3)
with raises("EBUSY", "ENODEV"):  # a store into such a mapping would reach one PE only
    mmap.mmap(again(reader, os.O_RDWR), 4096)

sh(f"sh -c 'echo new > /dev/stdout' > {M[0]}/all/new")
same([sh(f"cat {m}/self/new") for m in M], [b"new\n"] * 3)
sh(f"{{ echo one; : < /dev/stdout; sleep 0.05; echo two; }} > {M[0]}/all/grown")
same([sh(f"cat {m}/self/grown") for m in M], [b"one\ntwo\n"] * 3)

# A program that resolves a ptr/ link itself must find no directory in which to create the file.
resolved = os.path.realpath(f"{M[0]}/ptr/self/heap")
with raises("ENOENT"):
    os.stat(os.path.dirname(resolved))
