"""No way of reading a segment may create a page that nobody wrote."""
import os
import struct

from lib import M, Ctl, raises, same, together

SIZE, PAGE = 4 << 20, os.sysconf("SC_PAGESIZE")
ctls = [Ctl(mount) for mount in M]
for name in "sparse", "out", "index":
    ctls[0](f"alloc {name} {SIZE}")


def write(path, data, offset=0):
    with open(path, "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), data, offset)


def read(path, length=SIZE):
    with open(path, "rb") as file:
        return file.read(length)


def pages(pe):
    return os.stat(f"{M[pe]}/ptr/self/sparse").st_blocks * 512 // PAGE


def on_all(line):
    together(*[lambda ctl=ctl: ctl(line) for ctl in ctls])


# PE 1 has written two pages, and the others none.
want = bytearray(SIZE)
for offset in PAGE, 3 << 20:
    want[offset] = 7
    write(f"{M[1]}/self/sparse", b"\7", offset)
offsets = range(0, SIZE, PAGE)
words = b"".join(want[offset:offset + 8] for offset in offsets)
for mount in M:
    write(f"{mount}/self/index", struct.pack(f"{len(offsets)}q", *[offset // 8 for offset in offsets]))


def check(what, out=None, expected=None):
    if out:
        assert read(out, len(expected)) == expected, f"{what} gave wrong bytes"
        write(out, b"\xff" * SIZE)
    same((what, [pages(pe) for pe in range(3)]), (what, [0, 2, 0]))


for mount, ctl in zip(M[:2], ctls):
    with open(f"{mount}/pe/1/sparse", "rb", buffering=0) as file:
        for length in 1, 8, 2000:
            same([os.pread(file.fileno(), length, offset) for offset in offsets], [want[offset:offset + length] for offset in offsets])
    check("small reads")
    for offset in offsets[::8]:
        for line in f"fetch pe/1/sparse {offset}", f"compare_swap pe/1/sparse {offset} 5 6":
            same(ctl(line), str(want[offset]))
        ctl(f"wait pe/1/sparse {offset} eq {want[offset]}")
    with raises("ETIMEDOUT"):
        Ctl(mount)("wait pe/1/sparse 2m eq 1 timeout=20ms")
    check("atomics")
    for pe in range(3):
        out = f"{M[pe]}/self/out"
        ctl(f"copy pe/1/sparse 0 pe/{pe}/out 0 {SIZE}")
        check("copy", out, want)
        ctl(f"copy pe/1/sparse 0 pe/{pe}/out 0 8 {len(offsets)} {PAGE} 8")
        check("strided copy", out, words)
        ctl(f"gather pe/1/sparse pe/{pe}/out 0 8 self/index 0 {len(offsets)}")
        check("gather", out, words)
        ctl(f"scatter pe/1/sparse {PAGE} pe/{pe}/out 8 self/index 0 {len(offsets)}")
        check("scatter", out, words[8:16])

for length in 64, SIZE:
    on_all(f"reduce sum i64 self/sparse 0 self/out 0 {length // 8}")
    check("reduce", f"{M[2]}/self/out", want[:length])
on_all("collect self/sparse 0 self/out 0 1m")
check("collect", f"{M[0]}/self/out", bytes(1 << 20) + want[:1 << 20])
on_all("alltoall self/sparse 0 self/out 0 1m")
check("alltoall", f"{M[0]}/self/out", bytes(1 << 20) + want[:1 << 20])
on_all(f"broadcast 1 self/sparse 0 {SIZE}")
assert read(f"{M[0]}/self/sparse") == want
same(pages(1), 2)
