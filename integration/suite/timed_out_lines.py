"""A line that needs a paused PE ends at its timeout, changes nothing here afterwards, and leaves this PE working."""
import mmap
import struct

from lib import *

here, there = (mmap.mmap(rw(f"{m}/ptr/self/heap"), 0) for m in M[:2])
here[:16] = struct.pack("<2q", HEAP // 8, 0)  # the first row of PE 1, and then of PE 0
there[:8] = b"far away"
for line in "gather pe/*/heap self/heap 4096 8 self/heap 0 2", "copy pe/1/heap 0 self/heap 4096 8", "copy pe/1/heap 0 self/heap 4096 4 2 4 4":
    Ctl(M[0])(line)
    same(here[4096:4104], b"far away")
    with paused(status(M[1])["daemon"]["pid"]):
        with raises("ETIMEDOUT"):
            background(Ctl(M[0]), f"{line} timeout=100ms").result(5)
        here[4096:4112] = b"written later..."
        same(background(Ctl(M[0]), "fetch self/heap 0").result(5), str(HEAP // 8))
    same(Ctl(M[0])("fetch pe/1/heap 8"), "0")
    time.sleep(0.1)
    same(here[4096:4112], b"written later...")

# Lines that wait for PE 1 or write to it keep their limit too.
for line in "wait pe/1/heap 8 eq 1", "add pe/1/heap 16 1", "copy self/heap 0 pe/1/heap 64 8", "scatter self/heap 0 pe/1/heap 8 self/heap 8 1":
    with paused(status(M[1])["daemon"]["pid"]), raises("ETIMEDOUT"):
        background(Ctl(M[0]), f"{line} timeout=100ms").result(5)
    assert Ctl(M[0])("fetch pe/1/heap 16") in ("0", "1")
