"""Works three PEs hard, twice, and finds them no larger the second time."""
import fcntl
import multiprocessing
import os
import random
import subprocess
import threading

from lib import *

soak = os.environ["SOAK"] == "1"
SECONDS, CYCLES, MOUNTS = (30, 5000, 100) if soak else (2, 300, 5)  # in each of the two rounds
with open(f"/proc/{status(M[2])['daemon']['pid']}/cmdline") as file:
    command = [word.replace("foreground,", "") for word in file.read().split("\0")[:-1]]
network = open(f"/proc/{status(M[2])['daemon']['pid']}/ns/net")


def mixed(seed):
    random.seed(seed)
    mount, deadline = M[seed % 3], time.monotonic() + SECONDS
    ctl = Ctl(mount)
    while time.monotonic() < deadline:
        pe, name = random.randrange(3), random.choice(["heap", "heap", "churn"])
        try:
            with open(f"{mount}/pe/{pe}/{name}", "r+b", 0, opener=lambda p, f: os.open(p, f | random.choice([0, os.O_NONBLOCK]))) as file:
                file.seek(4096)
                file.write(bytes(random.randrange(1, 1 << 17)))
                file.read(random.randrange(1 << 17))
                fcntl.lockf(file, fcntl.LOCK_EX, 1, seed)
            ctl(f"fetch_add pe/{pe}/{name} 8 1\ncopy pe/{pe}/{name} 4k pe/{(pe + 1) % 3}/heap 4k 9999")
            if seed < 3:
                ctl("alloc churn 1m\nfree churn")
        except OSError as error:
            # churn was freed. Every descriptor of the mount hears of a pipelined put that failed for that reason.
            assert error.errno == errno.ESTALE or error.errno == errno.ENOENT and (name == "churn" or seed < 3), error
            ctl = Ctl(mount)


def work():
    with multiprocessing.get_context("fork").Pool(64) as pool:
        pool.map(mixed, range(64), 1)

    ctl = Ctl(M[0])
    ctl("alloc churn 1m\nfree churn\nset self/heap 0 0")
    waiters = [threading.Thread(target=Ctl(M[n % 2]), args=["wait pe/0/heap 0 eq 1"]) for n in range(500)]
    for waiter in waiters:
        waiter.start()
    eventually(lambda: sum(status(m)["daemon"]["goroutines"] for m in M) > 750)
    assert all(waiter.is_alive() for waiter in waiters)
    ctl("set self/heap 0 1")
    for waiter in waiters:
        waiter.join()

    for n in range(CYCLES):
        ctl("alloc cycle 64k\ncopy self/heap 0 pe/1/cycle 0 64k\nadd pe/2/cycle 0 1")
        os.readlink(f"{M[0]}/ptr/self/cycle")
        ctl("free cycle")

    # The last PE comes and goes.
    for n in range(MOUNTS):
        subprocess.run(["umount", M[2]], check=True)
        eventually(lambda: status(M[0])["pes"][2]["state"] == "down")
        subprocess.run(["nsenter", f"--net=/proc/{os.getpid()}/fd/{network.fileno()}", *command], check=True)
        ctl("add pe/2/heap 8 1")
        Ctl(M[2])("add pe/0/heap 8 1")


def measure():
    time.sleep(1.5)
    sizes = []
    for mount in M[:2]:
        daemon = status(mount)["daemon"]
        with open(f"/proc/{daemon['pid']}/status") as file:
            memory = {line.split(":")[0]: line.split()[1] for line in file if line.startswith("Rss")}
        sizes.append({"descriptors": len(os.listdir(f"/proc/{daemon['pid']}/fd")), "goroutines": daemon["goroutines"],
                      "nodes": daemon["nodes"], "open_files": daemon["open_files"],
                      "MiB": (int(memory["RssAnon"]) + int(memory["RssShmem"])) >> 10})
    print(sizes)
    return sizes


work()
before = measure()
work()
for first, second in zip(before, measure()):
    # Up to eight connections to each peer, and each way, open as they are needed.
    slacks = {"descriptors": 16, "goroutines": 16, "nodes": 8, "open_files": 0}
    if SLOWDOWN == 1:  # the race detector's own memory would hide the daemon's
        slacks["MiB"] = 16 + first["MiB"] // 2
    for what, slack in slacks.items():
        assert second[what] <= first[what] + slack, what
subprocess.run(["umount", M[2]], check=True)
