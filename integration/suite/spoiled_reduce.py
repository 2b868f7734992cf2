"""An in-place reduce is cut short half way. A retry must not take the half-summed buffer as its input."""
import mmap

import numpy as np

from lib import *

COUNT = 4 << 20
LINE = f"reduce sum i64 self/heap 0 self/heap 0 {COUNT}"
buffers = [np.frombuffer(mmap.mmap(rw(f"{m}/ptr/self/heap"), 0), np.int64, COUNT) for m in M]
daemon = status(M[1])["daemon"]["pid"]


def refill():
    for buffer in buffers:
        buffer[:] = 1


def cut_short():
    """Stops PE 1 once the first sums have appeared, and reports whether that left the work half done."""
    refill()
    results = background(outcomes, LINE)
    while not results.done() and not any((buffer[::4096] != 1).any() for buffer in buffers):
        time.sleep(0.0002)
    with paused(daemon):
        eventually(lambda: status(M[0])["pes"][1]["state"] == status(M[2])["pes"][1]["state"] == "down")
    results = results.result(15 * SLOWDOWN)
    eventually(all_are_up)
    eventually(lambda: outcomes(f"barrier again timeout={SLOWDOWN}") == ["ok"] * 3)
    for result, buffer in zip(results, buffers):
        assert result == "EHOSTDOWN" or result == "ok" and (buffer == 3).all(), results
    return any(result != "ok" and (buffer != 1).any() for result, buffer in zip(results, buffers))


assert any(cut_short() for _ in range(5)), "the reduce always finished before PE 1 stopped"
for line in LINE, LINE, f"reduce max i64 self/heap 0 self/heap {8 * COUNT} {COUNT}":
    same(outcomes(line), ["EINVAL"] * 3)
refill()
same(outcomes(LINE), ["ok"] * 3)
assert all((buffer == 3).all() for buffer in buffers)
