"""Writes to all/ that race leave every PE with the same bytes."""
import threading

from lib import *

writers, parts = [rw(f"{m}/all/heap") for m in M], [rw(f"{m}/self/heap") for m in M]
start = threading.Barrier(len(M))


def broadcast(pe, data):
    start.wait()
    same(os.pwrite(writers[pe], data, 0), len(data))


for length, rounds in (8, 300), (300_000, 30):
    for n in range(max(scaled(rounds), 3)):
        values = [bytes([n % 64 * 4 + pe + 1]) * length for pe in range(len(M))]
        together(*(lambda pe=pe: broadcast(pe, values[pe]) for pe in range(len(M))))
        found = {os.pread(part, length, 0) for part in parts}
        assert len(found) == 1, f"the PEs differ after round {n} of {length} bytes"
        assert set(found.pop()) <= {value[0] for value in values}
