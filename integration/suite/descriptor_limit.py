"""A daemon at its limit on descriptors gives EMFILE and the cure, and works again once it has some."""
import contextlib
import errno
import itertools
import os
import subprocess

from lib import M, Ctl, same, status, together

daemons = [status(mount)["daemon"]["pid"] for mount in M]
owner = os.stat(f"/proc/{daemons[0]}").st_uid


def prlimit(pid, *args):
    return subprocess.check_output(["prlimit", f"--pid={pid}", *args], user=owner, group=os.stat(f"/proc/{pid}").st_gid, text=True)


@contextlib.contextmanager
def limited(pe, free, keep_spare=False):
    """Leaves the daemon that many descriptors to open.

    A listener turns callers away with a spare descriptor, which is useless if its number is above the
    limit. That cannot happen to a limit that was set before the start, and keep_spare prevents it here.
    """
    used = set(map(int, os.listdir(f"/proc/{daemons[pe]}/fd")))
    unused = (fd for fd in itertools.count() if fd not in used)
    before = int(prlimit(daemons[pe], "--nofile", "--output=SOFT", "--noheadings"))
    limit = next(itertools.islice(unused, free, None))
    for fd in used if keep_spare else []:
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/{daemons[pe]}/fd/{fd}") == os.devnull:
                limit = max(limit, fd + 1)
    prlimit(daemons[pe], f"--nofile={limit}:")
    try:
        yield
    finally:
        prlimit(daemons[pe], f"--nofile={before}:")


def add(pe, target):
    """Gives False if the line failed for want of descriptors."""
    ctl = Ctl(M[pe])
    try:
        ctl(f"add {target} 0 1")
    except OSError as error:
        said = ctl.reply()
        assert error.errno == errno.EMFILE and "ulimit -n" in said, (error, said)
        return False
    return True


# Each of these pairs has never talked. One more descriptor at a time takes the first use past each of its steps.
for caller, target, short in (3, 4, 3), (5, 6, 6):
    for free in itertools.count():
        with limited(short, free, keep_spare=short == target):
            if add(caller, f"pe/{target}/heap"):
                break
        same({pe["state"] for mount in (M[0], M[caller]) for pe in status(mount)["pes"]}, {"up"})
        assert free < 10, "it never worked again"
    assert free > 0, "the limit had no effect"
    same(Ctl(M[target])("fetch self/heap 0"), "1")
    reach = status(M[caller])["pes"][target]
    same(reach["transport"], "shm" if os.path.exists(f"{M[caller]}/ptr/{target}") else "tcp")
    assert "descriptor" not in reach["reason"], reach

    # Many callers at once make do with the connections that there are.
    with limited(short, 0, keep_spare=short == target):
        together(*[lambda: [Ctl(M[caller])(f"copy pe/{target}/heap 1m self/heap 1m 4m") for _ in range(5)]] * 6)

Ctl(M[0])("alloc more 4096")
with limited(0, 0):
    ctl = Ctl(M[0])
    try:
        ctl("set self/more 0 1")
        raise AssertionError("a part was made without a descriptor")
    except OSError as error:
        said = ctl.reply()
        assert error.errno == errno.EMFILE and "ulimit -n" in said, (error, said)
same(Ctl(M[0])("fetch_add self/more 0 1"), "0")
