"""The table of operations. A row runs one step: it prepares, makes one attempt, and checks what came of it.

The name of a row for a ctl line begins with its verb. PE 0 makes the calls, and PE 1 is the one that fails.
"""
import fcntl
import struct
import threading

from lib import *
from caller import MEMORY, SLOT, SLOTS, compare, pattern, sizes
from program import Failed
from faults import OUTAGES

LARGE = 1_080_000  # more than one FUSE request, and more than one message
SECOND, THIRD = SLOT // 2, SLOT - 65536  # where a slot's other buffers begin
THERE, PIPELINED = "pe/1/heap", os.O_RDWR | os.O_NONBLOCK
PERIOD = 101  # the words that a member gives to a collective repeat after this many
ROW, ROWS_MOVED, BLOCK = 4096, 100, 200_000


def words(values):
    return struct.pack(f"<{len(values)}q", *values)


def repeated(values, length):
    return (words(values) * (length // (8 * len(values)) + 1))[:length]


def transfer(c, calls, results, through=None):
    """The calls must leave the results, which are bytes by PE and offset."""
    for (pe, at), data in results.items():
        c.store(pe, at, pattern(len(data), "old", c.step))
    try:
        c.attempt(*calls)
    except Failed:
        for (pe, at), data in results.items():
            c.overwrite(pe, at, len(data), through)
    else:
        for (pe, at), data in results.items():
            c.expect(pe, at, data)


def source(c, pe, at, length):
    data = pattern(length, "source", c.step, pe)
    c.store(pe, at, data)
    return data


def atomic(verb, rule, operands="{value}", replies=True):
    def row(c):
        old, value, later = (c.random.getrandbits(60) for _ in range(3))
        c.store(1, c.at, words([old]))
        try:
            got = c.attempt(("line", f"{verb} {THERE} {c.at} " + operands.format(old=old, value=value)))
        except Failed:
            [found] = c.insist(("line", f"swap {THERE} {c.at} {later}"))
            # The swap may itself have failed, happened all the same, and been repeated.
            assert int(found) in (old, rule(old, value), later), f"{verb} {value} turned {old} into {found}"
            c.expect(1, c.at, words([later]))
        else:
            same(got, [str(old)] if replies else [])
            c.expect(1, c.at, words([rule(old, value)]))
    return row


def wait(c):
    c.store(1, c.at, words([-1]))
    setter = threading.Timer(c.random.uniform(0, 0.3 if c.is_held_up else 0.003), c.store, [1, c.at, words([c.step])])
    setter.start()
    with contextlib.suppress(Failed):
        c.attempt(("line", f"wait {THERE} {c.at} eq {c.step}"))
        c.expect(1, c.at, words([c.step]))
    setter.join()


def copy(src, dst, length=LARGE, shape=None):
    def row(c):
        data = source(c, src, c.at, length)
        transfer(c, [("line", f"copy pe/{src}/heap {c.at} pe/{dst}/heap {c.at + SECOND} {shape or length}")], {(dst, c.at + SECOND): data})
    return row


def gather(c):
    tables, per_pe = [source(c, pe, c.at, ROW * ROWS_MOVED) for pe in range(3)], len(MEMORY[0]) // ROW
    chosen = [(n % 3, c.random.randrange(ROWS_MOVED)) for n in range(ROWS_MOVED)]
    c.store(0, c.at + THIRD, words([pe * per_pe + c.at // ROW + n for pe, n in chosen]))
    transfer(c, [("line", f"gather pe/*/heap self/heap {c.at + SECOND} {ROW} self/heap {c.at + THIRD} {ROWS_MOVED}")],
             {(0, c.at + SECOND): b"".join(tables[pe][n * ROW:(n + 1) * ROW] for pe, n in chosen)})


def scatter(c):
    data, order = source(c, 0, c.at, ROW * ROWS_MOVED), c.random.sample(range(ROWS_MOVED), ROWS_MOVED)
    c.store(0, c.at + THIRD, words([c.at // ROW + n for n in order]))
    transfer(c, [("line", f"scatter self/heap {c.at} {THERE} {ROW} self/heap {c.at + THIRD} {ROWS_MOVED}")],
             {(1, c.at): b"".join(data[n * ROW:(n + 1) * ROW] for n in map(order.index, range(ROWS_MOVED)))})


def collective(line, length, result, in_place=False):
    """Every member gives length bytes, and must get result(its PE, what each gave in this step)."""
    def row(c):
        if c.has_lost_step:
            find_step(c)
        src, dst = c.at, c.at + (0 if in_place else SECOND)
        given = [repeated([c.step << 32 | pe << 16 | n for n in range(PERIOD)], length) for pe in range(3)]
        want = result(c.pe, given)
        c.store(c.pe, dst, bytes(len(want)))
        c.store(c.pe, src, given[c.pe])
        c.entered = c.step
        try:
            c.attempt(("line", line.format(src=f"self/heap {src}", dst=f"self/heap {dst}"), True), also_allowed=lambda why: is_explained(c, why))
        except Failed as failure:
            # A cancelled collective counts on every member, so the next step needs no more than to be written.
            c.has_lost_step = failure.why not in ("ETIMEDOUT", "ECANCELED")
            if not c.has_lost_step:
                record(c, "was cancelled")
            c.overwrite(c.pe, dst, len(want))
        else:
            record(c, "succeeded")
            assert all(member.entered >= c.step for member in c.team), f"PE {c.pe} finished step {c.step} before all had begun it"
            c.expect(c.pe, dst, want)
        if not in_place:  # no member may read this any more, either
            c.overwrite(c.pe, src, length)
    row.is_collective = True
    return row


def record(c, outcome):
    other = c.team[0].outcomes.setdefault(c.step, outcome)
    assert other == outcome, f"step {c.step} {outcome} on PE {c.pe}, but {other} on another"


def is_explained(c, why):
    """PE 0 may cancel a collective at any time. Members may disagree only while one is looking for its step."""
    return why in ("ETIMEDOUT", "ECANCELED") and c.pe != 0 or why == "EINVAL" and any(member.has_lost_step for member in c.team)


def find_step(c):
    """After EHOSTDOWN or a kill, members may be at different steps. They all go on from the furthest."""
    at = SLOT * SLOTS
    c.store(c.pe, at, words([c.step]))
    c.insist(("line", "barrier again", True), ("line", f"reduce max i64 self/heap {at} self/heap {at + 8} 1", True),
             despite=("EHOSTDOWN", "EINVAL", "ETIMEDOUT", "ECANCELED"))
    [c.step], c.has_lost_step = struct.unpack_from("<q", MEMORY[c.pe], at + 8), False


def total(_, given):
    period = [struct.unpack_from(f"<{min(len(data) // 8, PERIOD)}q", data) for data in given]
    return repeated([sum(column) for column in zip(*period)], len(given[0]))


def reduce(length, in_place=False):
    return collective(f"reduce sum i64 {{src}} {{dst}} {length // 8}", length, total, in_place)


def read(length):
    def row(c):
        data = source(c, 1, c.at, length)
        c.insist(("open", THERE))
        with contextlib.suppress(Failed):
            compare(c.attempt(("read", c.at, length)), data, "read")
    return row


def open_and_read(c):
    name, data = f"new{c.step}", pattern(8, c.step)
    c.insist(("line", f"alloc {name} 8"))
    c.insist(("open", f"self/{name}"), ("write", 0, data), ("close",), pe=1)
    with contextlib.suppress(Failed):
        compare(c.attempt(("open", f"pe/1/{name}"), ("read", 0, 8)), data, "read")


def write(length, then, flags=os.O_RDWR, name=THERE, pes=(1,)):
    def row(c):
        data = pattern(length, c.step)
        c.insist(("open", name, flags))
        transfer(c, [("write", c.at, data), (then,)], {(pe, c.at): data for pe in pes}, through=name)
    return row


def write_to_full_queue(c):
    """A pipelined write blocks only when about 64 MiB are waiting."""
    earlier, data = pattern(LARGE, "earlier", c.step), pattern(LARGE, c.step)
    c.insist(("open", THERE, PIPELINED))
    transfer(c, [("write", c.at, earlier)] * (70 if c.is_held_up and not c.strike.brief else 1) + [("write", c.at, data), ("fsync",)], {(1, c.at): data})


def copy_file_range(c):
    data = source(c, 2, c.at, LARGE)
    c.insist(("open", THERE))
    transfer(c, [("copy_from", "pe/2/heap", c.at, LARGE)], {(1, c.at): data})


def fallocate(c):
    c.insist(("open", THERE))
    transfer(c, [("punch", c.at, LARGE)], {(1, c.at): bytes(LARGE)})


def ftruncate(c):
    c.insist(("open", THERE, os.O_RDWR | os.O_TRUNC))
    transfer(c, [("truncate", LARGE)], {(1, 0): bytes(LARGE)})


def rival_can_lock(c, kind):
    try:
        c.insist(("open", THERE), (kind, fcntl.LOCK_EX | fcntl.LOCK_NB), (kind, fcntl.LOCK_UN), pe=2, passing_on="EAGAIN")
    except Failed:
        return False
    return True


def lock(kind, contended=False):
    def row(c):
        c.insist(("open", THERE))
        if contended:
            c.insist(("open", THERE), (kind, fcntl.LOCK_EX), pe=2)
            rival = threading.Timer(c.random.uniform(0, 0.3 if c.is_held_up else 0.003), c.client(2), [("drop",)])
            rival.start()
        why = None
        try:
            c.attempt((kind, fcntl.LOCK_EX))
        except Failed as failure:
            why = failure.why
        if contended:
            rival.join()
        if why is None and rival_can_lock(c, kind) and c.client().process:
            with contextlib.suppress(Failed):  # only a lock that was lost may have two holders, and then its descriptor says so
                c.client()(("read", c.at, 1))
                raise AssertionError("two processes hold the lock")
        if why in (None, "gave up"):  # the handler's exception may have come after the call succeeded
            c.client()(("drop",))
        eventually(lambda: rival_can_lock(c, kind))
    return row


def unlock(kind):
    def row(c):
        data = pattern(4000, c.step)
        c.insist(("open", THERE, PIPELINED), (kind, fcntl.LOCK_EX))
        transfer(c, [("write", c.at, data), (kind, fcntl.LOCK_UN)], {(1, c.at): data})
        assert not c.succeeded or rival_can_lock(c, kind), "the lock is still held"
        eventually(lambda: rival_can_lock(c, kind))
    return row


def change(calls, before, after, partly=()):
    """A change to all/. A state is the sizes of this step's two names, with None for one that does not exist."""
    def row(c):
        names = a, b = f"a{c.step}", f"b{c.step}"
        state = lambda mount: tuple(sizes(mount, names).values())

        def shows(mount, wanted):
            try:
                return state(mount) == wanted
            except OSError as error:  # a PE that is cut off shows nothing rather than old names
                assert error.errno == errno.EHOSTDOWN, error
                return False

        for name, size in zip(names, before):
            if size:
                c.insist(("line", f"alloc {name} {size}"))
        shows(M[1], before)  # which gives PE 1 a lease, and only that lets it hold a change up
        try:
            c.attempt(*calls(a, b))
            allowed = [after]
            # A PE that was away learns of the change when it is back.
            for mount in M[:1] if c.strike and c.strike.fault in OUTAGES else M:
                same(state(mount), after)
        except Failed as failure:
            allowed = [before, *partly] + ([] if failure.why == "EINTR" else [after])
            c.insist(("drop",), ("line", f"alloc later{c.step} 8"))
        final = state(M[0])
        assert final in allowed, f"the sizes of {names} are {final}"
        eventually(lambda: all(shows(mount, final) for mount in M))
        c.names.update(zip(names, final))
        if c.succeeded and calls is create:
            compare(c.insist(("open", f"self/{a}"), ("read", 0, 5000), pe=1), pattern(4000, a), "the new file")
    return row


def create(name, _):
    return [("open", f"all/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL), ("write", 0, pattern(4000, name)), ("close",)]


def truncate_new(name, _):
    return [("open", f"all/{name}", os.O_WRONLY | os.O_CREAT), ("truncate", 4096), ("close",)]


ROWS = {
    "alloc": change(lambda a, b: [("line", f"alloc {a} 4096")], (None, None), (4096, None)),
    "free": change(lambda a, b: [("line", f"free {a}")], (4096, None), (None, None)),
    "set": atomic("set", lambda old, value: value, replies=False),
    "add": atomic("add", int.__add__, replies=False),
    "and": atomic("and", int.__and__, replies=False),
    "or": atomic("or", int.__or__, replies=False),
    "xor": atomic("xor", int.__xor__, replies=False),
    "fetch": atomic("fetch", lambda old, value: old, operands=""),
    "swap": atomic("swap", lambda old, value: value),
    "fetch_add": atomic("fetch_add", int.__add__),
    "fetch_and": atomic("fetch_and", int.__and__),
    "fetch_or": atomic("fetch_or", int.__or__),
    "fetch_xor": atomic("fetch_xor", int.__xor__),
    "compare_swap": atomic("compare_swap", lambda old, value: value, operands="{old} {value}"),
    "wait": wait,
    "copy-get": copy(1, 0),
    "copy-put": copy(0, 1),
    "copy-between-peers": copy(2, 1),
    "copy-strided": copy(1, 0, shape=f"1000 {LARGE // 1000} 1000 1000"),
    "gather": gather,
    "scatter": scatter,
    "barrier": collective("barrier", 0, lambda pe, given: b""),
    "reduce-small": reduce(64),
    "reduce-small-in-place": reduce(64, in_place=True),
    "reduce-large": reduce(LARGE),
    "reduce-large-in-place": reduce(LARGE, in_place=True),
    "broadcast": collective(f"broadcast 1 {{src}} {LARGE}", LARGE, lambda pe, given: given[1], in_place=True),
    "collect": collective(f"collect {{src}} {{dst}} {BLOCK}", BLOCK, lambda pe, given: b"".join(given)),
    "alltoall": collective(f"alltoall {{src}} {{dst}} {BLOCK}", 3 * BLOCK, lambda pe, given: b"".join(g[pe * BLOCK:][:BLOCK] for g in given)),

    "file-open": open_and_read,
    "file-read-small": read(8),
    "file-read-large": read(LARGE),
    "file-write-small": write(8, "flush"),
    "file-write-large": write(LARGE, "flush"),
    "file-write-pipelined": write_to_full_queue,
    "file-write-broadcast": write(LARGE, "flush", name="all/heap", pes=(0, 1, 2)),
    "file-fsync": write(4000, "fsync", PIPELINED),
    "file-close": write(4000, "close", PIPELINED),
    "file-copy_file_range": copy_file_range,
    "file-fallocate": fallocate,
    "file-ftruncate": ftruncate,
    "file-flock": lock("flock"),
    "file-flock-contended": lock("flock", contended=True),
    "file-flock-unlock": unlock("flock"),
    "file-fcntl": lock("lockf"),
    "file-fcntl-contended": lock("lockf", contended=True),
    "file-fcntl-unlock": unlock("lockf"),
    "file-create": change(create, (None, None), (4000, None), partly=[(0, None), (4000, None)]),
    "file-truncate-new": change(truncate_new, (None, None), (4096, None), partly=[(0, None), (4096, None)]),
    "file-rename": change(lambda a, b: [("rename", f"all/{a}", f"all/{b}")], (4096, 8), (None, 4096)),
    "file-unlink": change(lambda a, b: [("unlink", f"all/{a}")], (4096, None), (None, None)),
}
