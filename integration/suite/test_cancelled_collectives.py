"""A collective that is cancelled fails on every member, counts once, and is never taken up again."""
import mmap
import signal
import subprocess

from lib import *

PAUSE = 0.1 * SLOWDOWN
heaps = [memoryview(mmap.mmap(rw(f"{m}/ptr/self/heap"), 0)).cast("q") for m in M]


# A loop that skips a step that timed out gets each later step's own sum. PE 0 has left the first
# step before PE 1 reaches it, and PE 2 is the last to arrive.
def skipping(pe):
    sums = []
    if pe:
        eventually(lambda: heaps[0][1] >= pe)
    for step in 1, 10, 100:
        heaps[pe][0] = step
        line = "reduce sum i64 self/heap 0 self/heap 0 1" + (" timeout=20ms" if (pe, step) == (0, 1) else "")
        result = outcome(M[pe], line)
        sums.append(heaps[pe][0] if result == "ok" else result)
        heaps[0][1] = max(heaps[0][1], pe + 1)
    return sums


same(together(*(lambda pe=pe: skipping(pe) for pe in range(3))), [["ETIMEDOUT", 30, 300]] * 3)

# Members that retry stay in step too, however often one of them gave up.
same([outcome(M[0], "barrier timeout=10ms") for _ in range(3)], ["ETIMEDOUT"] * 3)
for pe in 1, 2:
    for _ in range(3):
        ctl = Ctl(M[pe])
        with raises("ETIMEDOUT"):
            ctl("barrier")
        assert "PE 0" in ctl.reply()
same(outcomes("barrier"), ["ok"] * 3)

# The same bytes on the same descriptor fail again, and count as no collective, until a blank line.
for buffering in 0, -1:
    fd = rw(f"{M[0]}/ctl")
    with open(fd, "wb", buffering) as file:
        line = b"barrier timeout=%dms\n" % (200 * SLOWDOWN)
        with raises("ETIMEDOUT"):
            file.write(line)
            file.flush()
        for _ in range(2):
            with raises("ETIMEDOUT"):
                file.flush() if buffering else file.write(line)
        assert "blank line" in [os.read(fd, 4096).decode() for _ in range(3)][-1]
        file.write(b"\n")
        file.flush()
        same([outcome(M[pe], "barrier") for pe in (1, 2)], ["ETIMEDOUT"] * 2)
        others = [background(outcome, M[pe], "barrier") for pe in (1, 2)]
        file.write(b"barrier\n")
        file.flush()
        same([other.result() for other in others], ["ok"] * 2)


def blocked(pe, line):
    shell = subprocess.Popen(["bash", "-c", f"trap : ALRM; echo {line} > {M[pe]}/ctl"], stderr=subprocess.DEVNULL,
                             preexec_fn=lambda: [signal.signal(s, signal.SIG_DFL) for s in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)])
    eventually(lambda: status(M[pe])["collectives"])
    return shell


# After Ctrl-C and the like, new processes with new inputs get a new result.
for ending in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL:
    line = "reduce sum i64 self/heap 0 self/heap 4m 100000"
    for heap in heaps:
        heap[0] = 1
    shell = blocked(0, line)
    shell.send_signal(signal.SIGALRM)  # a handled signal of another kind waits
    time.sleep(PAUSE)
    same(shell.poll(), None)
    shell.send_signal(ending)
    same(shell.wait(5 * SLOWDOWN), -ending)
    same([outcome(M[pe], line) for pe in (1, 2)], ["ECANCELED"] * 2)
    for heap in heaps:
        heap[0] = 100 + ending
    same(outcomes(line), ["ok"] * 3)
    same([heap[(4 << 20) // 8] for heap in heaps], [3 * (100 + ending)] * 3)
