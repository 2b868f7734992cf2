"""Clients at once, whose requests may share round trips. Each must get its own bytes, and its own errors."""
import random

from lib import *

CLIENTS, ROOM = 12, 256 << 10


def client(number):
    dice, start, model = random.Random(number), number * ROOM, {}
    files = {pe: rw(f"{M[0]}/pe/{pe}/heap", os.O_NONBLOCK * (number == 0)) for pe in (1, 2)}
    for step in range(scaled(1500)):
        pe = 1 if step % 100 < 80 else dice.choice((1, 2))
        mine = model.setdefault(pe, bytearray(ROOM))
        size = dice.choice((1, 8, 8, 100, 4096, 4096, 16384)) if dice.random() < 0.95 else dice.choice((16385, 100000))
        offset = dice.randrange(ROOM - size)
        if step % 50 < 20:
            mine[offset:offset + size] = data = dice.randbytes(size)
            same(os.pwrite(files[pe], data, start + offset), size)
        elif dice.random() < 0.02:
            same(os.pread(files[pe], 100, HEAP - 7), bytes(7))
        else:
            same(os.pread(files[pe], size, start + offset), mine[offset:offset + size])
    for pe, mine in model.items():
        os.fsync(files[pe])
        same(os.pread(rw(f"{M[pe]}/self/heap"), ROOM, start), mine)


together(*[lambda number=number: client(number) for number in range(CLIENTS)])

first, second = rw(f"{M[0]}/pe/1/heap"), rw(f"{M[0]}/pe/2/heap")
daemon, files = status(M[0])["daemon"]["pid"], [first] * 40 + [second] * 3 + [first] * 3


def batched():
    counts = status(M[0])["daemon"]
    return counts["batches"], counts["batched_requests"]


def check_batched_since(before):
    """Requests for another host that wait together must share round trips. Others need none."""
    batches, requests = (now - then for now, then in zip(batched(), before))
    if not is_near(M[0], 1):
        assert requests >= len(files) // 2 and requests >= 3 * batches, f"{requests} requests in {batches} batches"
    elif is_near(M[0], 2):
        same((batches, requests), (0, 0))


before = batched()
with paused(daemon):
    puts = [background(os.pwrite, fd, b"%8d" % n, 8 * n) for n, fd in enumerate(files)]
same([put.result() for put in puts], [8] * len(files))
check_batched_since(before)

before = batched()
with paused(daemon):
    gets = [background(os.pread, fd, 8, 8 * n) for n, fd in enumerate(files)]
same([int(get.result()) for get in gets], list(range(len(files))))
check_batched_since(before)
