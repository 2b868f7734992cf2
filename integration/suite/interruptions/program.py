"""A process that makes calls on a mount when it is told to, so that it can be signalled or killed in them.

It holds at most one file and one ctl descriptor, either raw or as Python's buffered files.
"""
import contextlib
import ctypes
import errno
import fcntl
import marshal
import os
import signal
import sys

libc = ctypes.CDLL(None, use_errno=True)
PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE
SET_PARENT_DEATH_SIGNAL = 1


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Raw:
    """Calls as a C program makes them."""

    def __init__(self, mount):
        self.mount, self.fd, self.ctl = mount, None, None

    def open(self, name, flags=os.O_RDWR):
        self.drop()
        self.fd = os.open(f"{self.mount}/{name}", flags)

    def close(self):
        fd, self.fd = self.fd, None
        os.close(fd)

    def drop(self):
        """Closes the file, if there is one, as a program does that has already met an error."""
        if self.fd is not None:
            with contextlib.suppress(OSError):
                self.close()

    def read(self, at, length):
        data = b""
        while len(data) < length and (more := os.pread(self.fd, length - len(data), at + len(data))):
            data += more
        return data

    def write(self, at, data):
        done = 0
        while done < len(data):
            done += os.pwrite(self.fd, data[done:], at + done)

    def flush(self):
        pass

    def fsync(self):
        self.flush()
        os.fsync(self.fd)

    def truncate(self, length):
        os.ftruncate(self.fd, length)

    def punch(self, at, length):
        checked(libc.fallocate(self.fd, PUNCH_HOLE, ctypes.c_int64(at), ctypes.c_int64(length)))

    def copy_from(self, name, at, length):
        with open(f"{self.mount}/{name}", "rb", 0) as source:
            end = at + length
            while at < end:
                at += os.copy_file_range(source.fileno(), self.fd, end - at, at, at)

    def flock(self, how):
        self.flush()
        fcntl.flock(self.fd, how)

    def lockf(self, how):
        self.flush()
        fcntl.lockf(self.fd, how, 8, 64)

    def rename(self, old, new):
        os.rename(f"{self.mount}/{old}", f"{self.mount}/{new}")

    def unlink(self, name):
        os.unlink(f"{self.mount}/{name}")

    def line(self, text, collective=False):
        """Runs a ctl line, and returns its replies."""
        if self.ctl is None:
            self.open_ctl()
        try:
            self.send(text.encode() + b"\n", collective)
        except OSError as error:
            error.strerror += f" {self.replies()}"
            self.after_failed_line()
            raise
        return [reply for reply in self.replies() if not reply.startswith("error: ")]

    def replies(self):
        return [reply.decode().strip() for reply in iter(lambda: os.read(self.ctl, 4096), b"")]

    def open_ctl(self):
        self.ctl = os.open(f"{self.mount}/ctl", os.O_RDWR)

    def send(self, data, collective):
        while data:
            try:  # os.write would hide EINTR
                data = data[checked(libc.write(self.ctl, data, len(data))):]
            except InterruptedError:
                assert not collective, "a collective gave EINTR"

    def after_failed_line(self):
        self.send(b"\n", False)


class Buffered(Raw):
    """Calls through open()'s files, which keep the bytes of a failed write and send them again."""

    def open(self, name, flags=os.O_RDWR):
        self.drop()
        self.file = open(f"{self.mount}/{name}", "wb" if flags & os.O_WRONLY else "r+b", opener=lambda path, _: os.open(path, flags))
        self.fd = self.file.fileno()

    def close(self):
        self.fd = None
        self.file.close()

    def read(self, at, length):
        self.file.seek(at)
        return self.file.read(length)

    def write(self, at, data):
        self.file.seek(at)
        self.file.write(data)

    def flush(self):
        self.file.flush()

    def truncate(self, length):
        self.file.truncate(length)

    def open_ctl(self):
        super().open_ctl()
        self.ctl_file = open(self.ctl, "wb")

    def send(self, data, collective):
        self.ctl_file.write(data)
        try:
            self.ctl_file.flush()
        except OSError:
            self.ctl_file.flush()  # as close would. If this succeeds, the line must have run once.
            assert not collective, "a failed collective succeeded when it was sent again"

    def after_failed_line(self):
        try:
            self.ctl_file.write(b"\n")
            self.ctl_file.flush()
            self.replies()
        except OSError:
            self.ctl = None
            with contextlib.suppress(OSError):
                self.ctl_file.close()


STYLES = {"raw": Raw, "buffered": Buffered}


class Failed(Exception):
    """A call did not report success. why is the name of an errno, "killed" or "gave up"."""

    def __init__(self, why, detail=""):
        super().__init__(why, detail)
        self.why = why


def send(file, message):
    data = marshal.dumps(message)
    file.write(len(data).to_bytes(8, "little") + data)
    file.flush()


def receive(fd):
    """Reads one message and no more, so that select can tell whether another has come."""
    def read(length):
        data = bytearray()
        while len(data) < length:
            if not (more := os.read(fd, min(length - len(data), 65536))):
                raise EOFError
            data += more
        return data
    return marshal.loads(read(int.from_bytes(read(8), "little")))


def serve(files):
    gives_up = False
    answers = open(1, "wb")  # sys.stdout may be unbuffered, and then a signal cuts a long write short

    def handle(*_):
        if gives_up:
            raise Failed("gave up")

    for handled in signal.SIGALRM, signal.SIGINT:
        signal.signal(handled, handle)
    while True:
        calls, wants_to_give_up = receive(0)
        send(answers, "begun")
        try:
            try:
                gives_up = wants_to_give_up
                answer = [getattr(files, name)(*args) for name, *args in calls][-1]
            finally:
                gives_up = False
        except OSError as error:
            answer = Failed(errno.errorcode[error.errno], str(error))
        except Failed as failure:
            answer = failure
        send(answers, (answer.args, None) if isinstance(answer, Failed) else (None, answer))


if __name__ == "__main__":
    libc.prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)  # since it may be blocked in a collective when the test ends
    with contextlib.suppress(EOFError, BrokenPipeError):
        serve(STYLES[sys.argv[2]](sys.argv[1]))
