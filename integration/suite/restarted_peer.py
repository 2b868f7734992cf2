"""Descriptors of PE 1's memory outlast a pause, and fail once it has ended. The test restarts it when told to."""
import sys

from lib import *

daemon, ending = int(sys.argv[1]), sys.argv[2]
same(status(M[0])["passthrough"], True)
Ctl(M[0])("alloc named 4096")
old = [rw(f"{M[0]}/pe/1/{name}") for name in ("heap", "named") for _ in range(20)]
old.append(rw(f"/dev/fd/{old[0]}"))
others = [rw(f"{M[0]}/pe/{pe}/heap") for pe in (0, 2)]

with paused(daemon):
    eventually(lambda: status(M[0])["pes"][1]["state"] == "down")
eventually(lambda: status(M[0])["pes"][1]["state"] == "up")
for fd in old:
    same(os.pwrite(fd, b"OLD", 0), 3)
    same(os.pread(fd, 3, 0), b"OLD")

os.kill(daemon, getattr(signal, ending))
open(f"{os.environ['HOME']}/ended", "w").close()
eventually(lambda: os.path.exists(f"{os.environ['HOME']}/restarted"))
Ctl(M[1])("alloc named 4096")

drain, pipe = os.pipe()
os.write(pipe, b"put")
for fd in old:
    with raises("EIO"):
        os.pread(fd, 3, 0)
    with raises("EIO"):
        os.pwrite(fd, b"put", 0)
    with raises("EPERM", "EIO"):
        os.splice(drain, fd, 3)
    with contextlib.suppress(OSError):
        os.close(fd)
for fd in others + [rw(f"{M[0]}/pe/1/{name}") for name in ("heap", "named")]:
    same(os.pwrite(fd, b"NEW", 0), 3)
    same(os.pread(fd, 3, 0), b"NEW")
    os.close(fd)
same([os.pread(rw(f"{M[1]}/self/{name}"), 3, 0) for name in ("heap", "named")], [b"NEW"] * 2)
eventually(lambda: status(M[0])["daemon"]["nodes"] < 10)
