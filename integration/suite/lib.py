"""Helpers for the tests' Python scripts."""
import concurrent.futures
import contextlib
import errno
import json
import os
import signal
import time

M = os.environ["MOUNTS"].split()
SLOWDOWN, SHARE = int(os.environ["SLOWDOWN"]), int(os.environ["SHARE"])
HEAP = 8 << 20


def scaled(count):
    """Fewer rounds on the paths that are slow, or repeat another."""
    return max(count // SHARE, 1)


def status(mount):
    with open(f"{mount}/status") as file:
        return json.load(file)


def is_near(mount, pe):
    return os.path.exists(f"{mount}/ptr/{pe}")


def rw(path, flags=0):
    return os.open(path, os.O_RDWR | flags)


def same(got, want):
    assert got == want, f"got {got!r:.300}, want {want!r:.300}"


@contextlib.contextmanager
def raises(*names):
    try:
        yield
    except OSError as error:
        assert error.errno in [getattr(errno, name) for name in names], f"got {error}, want {names}"
    else:
        raise AssertionError(f"no error, want {names}")


@contextlib.contextmanager
def paused(daemon):
    """The requests that are begun meanwhile reach the daemon together."""
    os.kill(daemon, signal.SIGSTOP)
    try:
        yield
        time.sleep(0.05 * SLOWDOWN)
    finally:
        os.kill(daemon, signal.SIGCONT)


def eventually(condition):
    deadline = time.monotonic() + 15 * SLOWDOWN
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


def together(*functions):
    with concurrent.futures.ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(f) for f in functions]]


def background(function, *args):
    return concurrent.futures.ThreadPoolExecutor(1).submit(function, *args)


def outcome(mount, line):
    """Runs a line on a descriptor of its own, and returns "ok" or the name of its errno."""
    try:
        Ctl(mount)(line)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


def outcomes(line):
    """Runs a line on every PE at once."""
    return together(*(lambda mount=mount: outcome(mount, line) for mount in M))


def all_are_up():
    return all(pe["state"] == "up" for mount in M for pe in status(mount)["pes"])


class Ctl:
    def __init__(self, mount):
        self.fd = rw(f"{mount}/ctl")

    def __del__(self, close=os.close):
        close(self.fd)

    def write(self, data):
        same(os.write(self.fd, data), len(data))

    def reply(self):
        return os.read(self.fd, 4096).decode().rstrip("\n")

    def __call__(self, line):
        self.write(line.encode() + b"\n")
        return self.reply()
