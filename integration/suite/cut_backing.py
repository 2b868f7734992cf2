"""With PE 1's backing file cut short, every use of its heap gives EIO, and nothing else suffers."""
import errno
import fcntl
import os
import sys

from lib import HEAP, M, Ctl, raises, rw, same, status, together

backing = f"{sys.argv[1]}/heap1"
Ctl(M[0])("alloc whole 8m")
# A lock ends with its link, so this one shows at the end that the link has lasted.
locked = rw(f"{M[0]}/pe/1/whole")
fcntl.flock(locked, fcntl.LOCK_EX)
os.truncate(backing, 0)


def outcome(mount, line):
    try:
        Ctl(mount)(line)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "success"


cut = "pe/1/heap"
lines = [f"{verb} {cut} 64 1" for verb in "set add and or xor swap fetch_add fetch_and fetch_or fetch_xor".split()]
lines += [f"fetch {cut} 64", f"compare_swap {cut} 64 0 1", f"wait {cut} 64 eq 1", f"copy {cut} 0 {cut} 8 64k"]
for other in "pe/0/whole", "pe/1/whole", "pe/2/whole":
    for source, target in (cut, other), (other, cut):
        lines += [f"copy {source} 0 {target} 0 {shape}" for shape in ("8", "100", "3m", "8 100 4096 8")]
        lines += [f"gather {source} {target} 0 64 pe/3/whole 0 10", f"scatter {source} 0 {target} 64 pe/3/whole 0 10"]
lines.append(f"gather pe/0/whole pe/2/whole 0 64 {cut} 0 10")
for mount in M[:2]:
    for line in lines:
        same((mount, line, outcome(mount, line)), (mount, line, "EIO"))
    for path in cut, "all/heap":
        with open(f"{mount}/{path}", "r+b", buffering=0) as file:
            for length in 8, 1 << 20:
                with raises("EIO"):
                    os.pwrite(file.fileno(), bytes(length), 0)
    with open(f"{mount}/{cut}", "rb", buffering=0) as file:
        for length in 8, 1 << 20:
            with raises("EIO"):
                os.pread(file.fileno(), length, 0)

for length in 64, 2 << 20:
    collectives = [f"broadcast {root} self/heap 0 {length}" for root in (0, 1)]
    collectives.append(f"reduce sum i64 self/heap 0 self/heap 0 {length // 8}")
    for source, target in ("self/heap", "self/whole"), ("self/whole", "self/heap"):
        collectives += [f"{verb} {source} 0 {target} 0 {length}" for verb in ("collect", "alltoall")]
        collectives.append(f"reduce sum i64 {source} 0 {target} 0 {length // 8}")
    for line in collectives:
        outcomes = together(*[lambda mount=mount: outcome(mount, line) for mount in M])
        # A member that has its own result may succeed, where only PE 1's destination is cut.
        assert outcomes[1] == "EIO" and set(outcomes) <= {"EIO", "success"}, (line, outcomes)
        if line.startswith("broadcast 1") or "self/heap 0 self/" in line:  # the source is cut
            same((line, set(outcomes)), (line, {"EIO"}))
        # After a collective that succeeded on only some members, they must meet at a barrier.
        same(together(*[lambda mount=mount: outcome(mount, "barrier") for mount in M]), ["success"] * len(M))
        for mount in M[0], M[2], M[3]:  # a failed collective may have spoiled its input
            with open(f"{mount}/self/heap", "r+b") as file:
                file.write(bytes(length))

os.truncate(backing, HEAP)
same(Ctl(M[0])(f"fetch_add {cut} 64 1"), "0")
os.pread(locked, 8, 0)
with raises("EAGAIN"):
    fcntl.flock(rw(f"{M[2]}/pe/1/whole"), fcntl.LOCK_EX | fcntl.LOCK_NB)
same({pe["state"] for mount in M for pe in status(mount)["pes"]}, {"up"})
