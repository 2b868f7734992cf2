"""splice and sendfile give a small file's text or fail with EINVAL. They never give a false end or an old text."""
import subprocess

from lib import *

drain, pipe = os.pipe()


def moved(fd, call):
    """What a program gets if it falls back on read, as cat does."""
    try:
        n = call(fd)
    except OSError as error:
        same(error.errno, errno.EINVAL)
        return os.read(fd, 60000)
    return os.read(drain, n) if n else b""


def after_stat(fd):
    os.fstat(fd)
    return os.sendfile(pipe, fd, None, 60000)


for call in (lambda fd: os.splice(fd, pipe, 60000)), (lambda fd: os.sendfile(pipe, fd, None, 60000)), after_stat:
    for flags in 0, os.O_TRUNC, os.O_APPEND:
        fd = rw(f"{M[0]}/ctl", flags)
        for n, padding in enumerate((0, 0, 60000, 60000, 0)):
            os.write(fd, b"set pe/0/heap 0 %d%s\nfetch pe/0/heap 0\n" % (n, b" " * padding))
            same(moved(fd, call), b"%d\n" % n)
        same(os.fstat(fd).st_size, 0)

    same(moved(os.open(f"{M[1]}/my_pe", os.O_RDONLY), call), b"1\n")
    same(moved(os.open(f"{M[1]}/n_pes", os.O_RDONLY), call), b"3\n")
    fd, counts = os.open(f"{M[0]}/status", os.O_RDONLY), []
    for _ in range(3):
        os.lseek(fd, 0, os.SEEK_SET)
        counts.append(json.loads(moved(fd, call))["pes"][1]["atomics"]["count"])
        Ctl(M[0])("add pe/1/heap 0 1")
    same(counts, [counts[0], counts[0] + 1, counts[0] + 2])

# tail seeks to the end of a file that seems to have one.
ctl = Ctl(M[0])
ctl.write(b"set pe/0/heap 0 7\nfetch_add pe/0/heap 0 1\nfetch pe/0/heap 0\n")
same(subprocess.run(["tail", "-n1"], stdin=ctl.fd, stdout=subprocess.PIPE, check=True).stdout, b"8\n")
