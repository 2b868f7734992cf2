"""Crosses one row of rows.py with the faults of faults.py, from a raw descriptor and a buffered file.

Usage: interruptions             lists the rows
       interruptions ROW SEED    runs every cell of the row, and fails unless each fault hit a call in flight
       interruptions ROW SEED N  runs N cells, on a transport where some calls never wait for PE 1

It prints a line for each cell. $CUT_LINK and $MEND_LINK are commands, or empty if there is no link to lose.
"""
import random
import sys
import threading

from lib import *
from caller import PATIENCE, Caller
from faults import FAULTS, OUTAGES, Strike
from program import STYLES
from rows import ROWS


def work_normally(caller, row):
    """The PE must work again, and nothing that was cut short may have landed late."""
    deadline = time.monotonic() + PATIENCE
    while not caller.run(row):
        assert time.monotonic() < deadline, "the call never succeeds again"
    caller.check_promises()


def strikes(fault, random, is_sample):
    """The tries of one cell, which ends when one that is not brief is known to have hit."""
    for _ in range(0 if fault in OUTAGES else 1 if fault == "kill" else 3):
        yield Strike(fault, random, paused=None)
    if fault not in OUTAGES:
        yield Strike(fault, random, paused=1, early=True, brief=True)
    for _ in range(2):
        yield Strike(fault, random, paused=1)
    for _ in range(1 if is_sample else 25):
        yield Strike(fault, random, paused=1, early=True)
    if is_sample and fault in ("SIGALRM", "SIGINT", "kill"):
        yield Strike(fault, random, paused=0, early=True)


def run_row(row, seed, sample):
    team = []
    team += [Caller(pe, seed, team) for pe in range(3 if hasattr(row, "is_collective") else 1)]
    for member in team[1:]:
        threading.Thread(target=member.follow, args=[row], daemon=True).start()
    caller, chance = team[0], random.Random(seed)
    cells = [(fault, style) for fault in FAULTS for style in STYLES if fault != "lost link" or os.environ["CUT_LINK"]]
    for _ in range(2):  # the second shows how long a call usually takes
        work_normally(caller, row)
    for fault, caller.style in chance.sample(cells, min(sample or len(cells), len(cells))):
        print(f"{fault}, {caller.style}:", end=" ", flush=True)
        for strike in strikes(fault, random.Random(f"{seed} {fault} {caller.style}"), sample is not None):
            caller.run(row, strike)
            strike.wait()
            if not caller.succeeded:
                work_normally(caller, row)
            print(f"[hit in flight: {strike.outcome}]" if strike.hit else strike.outcome, end=" ", flush=True)
            if strike.hit and not strike.brief:
                break
        assert strike.hit or sample, "the fault never met a call in flight"
        time.sleep(0.05)  # for whatever is still on its way to land
        work_normally(caller, row)
        print()


if len(sys.argv) == 1:
    print(*ROWS)
else:
    run_row(ROWS[sys.argv[1]], f"{sys.argv[1]} {sys.argv[2]}", int(sys.argv[3]) if sys.argv[3:] else None)
