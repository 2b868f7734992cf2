import mmap
import os

import numpy as np

from lib import *

array = np.random.default_rng(3).random((301, 1000))
np.save(f"{M[1]}/all/a.npy", array)
np.savez(f"{M[2]}/all/z.npz", first=array, second=array[0])
np.save("a.npy", array)
for mount in M:
    same(os.path.getsize(f"{mount}/self/a.npy"), os.path.getsize("a.npy"))
    assert (np.load(f"{mount}/all/a.npy") == array).all()
    assert (np.load(f"{mount}/ptr/leader/a.npy", mmap_mode="r") == array).all()
    with np.load(f"{mount}/pe/1/z.npz") as both:
        assert (both["first"] == array).all() and (both["second"] == array[0]).all()


def everywhere(name, want):
    for mount in M:
        with open(f"{mount}/self/{name}", "rb") as file:
            same(file.read(), want)


# A new file is an ordinary one while it is open, and each close publishes it.
new = rw(f"{M[1]}/all/new", os.O_CREAT | os.O_EXCL)
os.write(new, b"hello")
os.close(os.dup(new))
everywhere("new", b"hello")
early = rw(f"{M[0]}/pe/2/new")
os.pwrite(new, b"world", 7)
same((os.fstat(new).st_size, os.pread(new, 99, 0)), (12, b"hello\0\0world"))
os.fsync(new)
same(os.pread(early, 99, 0), b"hello\0\0world")
os.ftruncate(new, 4)
os.pwrite(new, b"!", 6)
os.close(new)
everywhere("new", b"hell\0\0!")

if SLOWDOWN < 5:  # long enough to be sent while it is written, and changed after that
    long = bytearray(os.urandom(40 << 20))
    with open(f"{M[1]}/all/long", "wb") as file:
        file.write(long)
        file.seek(5)
        file.write(b"late")
    long[5:9] = b"late"
    everywhere("long", long)

for remove in os.unlink, lambda path: open(path, "w").close():
    Ctl(M[0])("alloc doomed 4096")
    stale = [rw(f"{M[0]}/pe/1/doomed", os.O_TRUNC), rw(f"{M[1]}/all/doomed")]
    kept = mmap.mmap(rw(f"{M[1]}/ptr/self/doomed"), 0)
    link = os.readlink(f"{M[1]}/ptr/self/doomed")
    os.pwrite(stale[0], b"kept", 0)
    remove(f"{M[2]}/all/doomed")
    for fd in stale:
        with raises("ESTALE"):
            os.pread(fd, 1, 0)
        with raises("ESTALE"):
            os.pwrite(fd, b"x", 0)
    same(kept[:4], b"kept")
    eventually(lambda: not os.path.exists(link))  # the memory is freed in the background

Ctl(M[0])("alloc awaited 8")
waiting = background(Ctl(M[0]), "wait pe/1/awaited 0 eq 1")
time.sleep(0.1 * SLOWDOWN)
Ctl(M[2])("free awaited")
with raises("ESTALE"):
    waiting.result(5 * SLOWDOWN)

# Two PEs that remove at once do not wait for each other.
ctl, names = Ctl(M[1]), [f"s{n}" for n in range(40 if os.environ["SHORT"] == "true" else 1000)]
for n, name in enumerate(names):
    ctl(f"alloc {name} 4096\nset pe/2/{name} 8 {n}")
same(sorted(set(os.listdir(f"{M[0]}/all")) & set(names)), sorted(names))
same([int(Ctl(M[2])(f"fetch self/{name} 8")) for name in names[::37]], list(range(0, len(names), 37)))
together(*(lambda i=i: [os.unlink(f"{M[i]}/all/{name}") for name in names[i::2]] for i in (0, 1)))
assert not set(os.listdir(f"{M[2]}/all")) & set(names)
