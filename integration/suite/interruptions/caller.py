"""What a row uses to make its calls, and to check them against the PEs' real memory."""
import mmap
import random
import traceback

from lib import *
from client import Client
from faults import FAULTS
from program import Failed

PATIENCE = 20 * SLOWDOWN
SLOT, SLOTS = 4 << 20, 3
# These mappings bypass every daemon, so they show what has really happened, even on a paused PE.
MEMORY = [mmap.mmap(rw(f"{mount}/ptr/self/heap"), 0) for mount in M]


def pattern(length, *key):
    """Bytes that belong to one step and purpose. Their period is prime, so that a shifted copy differs."""
    return (random.Random(repr(key)).randbytes(1009) * (length // 1009 + 1))[:length]


def compare(got, want, what):
    if got != want:
        same(len(got), len(want))
        at = next(i for i in range(len(want)) if got[i] != want[i])
        raise AssertionError(f"{what}: from byte {at} of {len(want)}, got {got[at:at + 16].hex()}, want {want[at:at + 16].hex()}")


class Caller:
    """One PE's program. It runs a row again and again, and each run is a step with values of its own."""

    def __init__(self, pe, seed, team):
        self.pe, self.random, self.team = pe, random.Random(f"{seed} {pe}"), team
        self.clients = {}
        self.style, self.strike, self.succeeded = "raw", None, False
        self.step, self.usual_seconds = 0, 0.001
        self.promised = {}  # by PE and offset, bytes that nothing may change any more
        self.names = {}  # likewise, the sizes of segments, with None for one that must not exist
        self.entered, self.has_lost_step, self.outcomes = 0, False, {}  # for collectives

    def client(self, pe=None):
        key = (self.pe, self.style) if pe is None else (pe, "raw")
        return self.clients.setdefault(key, Client(M[key[0]], key[1], PATIENCE))

    @property
    def at(self):
        """Steps take the slots in rotation, so what a step leaves behind is watched during the next ones."""
        return self.step % SLOTS * SLOT

    @property
    def is_held_up(self):
        return self.strike is not None and self.strike.paused is not None

    def run(self, row, strike=None):
        """Runs one step, and reports whether its call succeeded."""
        self.step, self.strike, self.succeeded = self.step + 1, strike, False
        row(self)
        return self.succeeded

    def attempt(self, *calls, also_allowed=lambda why: False):
        """Makes the calls that the row is about. The step's fault, if it has one, is aimed at these."""
        start, strike = time.monotonic(), self.strike
        try:
            answer = strike.make(self.client(), calls, self.usual_seconds) if strike else self.client()(*calls)
        except Failed as failure:
            allowed = {"EHOSTDOWN"} | (FAULTS[strike.fault] if strike else set())
            assert failure.why in allowed or also_allowed(failure.why), f"step {self.step} on PE {self.pe} failed with {failure}"
            raise
        if not strike:
            self.usual_seconds = min(time.monotonic() - start, 0.02 * SLOWDOWN)
        self.succeeded = True
        return answer

    def insist(self, *calls, pe=None, despite=("EHOSTDOWN",), passing_on=None):
        """Repeats calls until they succeed, since PE 1 may still be away."""
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                return self.client(pe)(*calls)
            except Failed as failure:
                if failure.why == passing_on:
                    raise
                assert failure.why in despite and time.monotonic() < deadline, f"{calls!r:.200} still fails with {failure}"
                time.sleep(0.1)

    def store(self, pe, at, data):
        if (pe, at) in self.promised:
            self.check_promise(pe, at)
            del self.promised[pe, at]
        MEMORY[pe][at:at + len(data)] = data

    def expect(self, pe, at, data):
        """The memory must hold these bytes now, and until a later step stores others."""
        compare(MEMORY[pe][at:at + len(data)], data, f"step {self.step} left a wrong value at {at} on PE {pe}")
        self.promised[pe, at] = self.step, data

    def check_promise(self, pe, at):
        step, data = self.promised[pe, at]
        compare(MEMORY[pe][at:at + len(data)], data, f"what step {step} left at {at} on PE {pe} changed later")

    def overwrite(self, pe, at, length, through=None):
        """Writes over what a failed call was changing. No part of that call may land afterwards."""
        data = pattern(length, "later", self.step)
        if pe == self.pe and not through:
            self.store(pe, at, data)
        else:
            self.insist(("open", through or f"pe/{pe}/heap"), ("write", at, data), ("close",))
        self.expect(pe, at, data)

    def check_promises(self):
        for pe, at in list(self.promised):
            self.check_promise(pe, at)
        for mount in M if self.names else []:
            same(sizes(mount, self.names), self.names)

    def follow(self, row):
        """Keeps another member of a collective going, in a thread, until the process ends."""
        try:
            while True:
                self.style = self.team[0].style
                if self.random.random() < 0.1:
                    time.sleep(self.random.uniform(0, 0.05))  # so that it reaches some collectives after they were cancelled
                self.run(row)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


def sizes(mount, names):
    listed = os.listdir(f"{mount}/all")
    return {name: os.path.getsize(f"{mount}/all/{name}") if name in listed else None for name in names}
