"""The test's end of a program.py."""
import select
import signal
import subprocess
import sys

import program
from lib import same
from program import Failed


class Client:
    """Starts the program when it is needed. A call is a tuple: the name of a method of program.Raw, and its arguments."""

    def __init__(self, mount, style, patience):
        self.mount, self.style, self.patience, self.process = mount, style, patience, None

    def begin(self, calls, gives_up=False):
        """Starts the calls. With gives_up, a signal's handler raises an exception, as a program's own time limit does."""
        if self.process is None:
            self.process = subprocess.Popen([sys.executable, "-S", program.__file__, self.mount, self.style], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        program.send(self.process.stdin, (calls, gives_up))
        same(program.receive(self.process.stdout.fileno()), "begun")

    def has_answered(self, seconds=0):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def is_blocked(self, seconds):
        """Waits that long for the answer, and reports whether the process is still asleep in its call.

        On a busy machine the process may not have reached its call yet, and is then given more time.
        """
        for _ in range(20):
            if self.has_answered(seconds):
                return False
            with open(f"/proc/{self.process.pid}/stat") as file:
                if file.read().rsplit(") ")[1][0] in "SD":
                    return not self.has_answered()
        return False

    def finish(self):
        assert self.has_answered(self.patience), f"a call on {self.mount} hangs"
        try:
            failure, answer = program.receive(self.process.stdout.fileno())
        except EOFError:
            status, self.process = self.process.wait(self.patience), None
            assert status == -signal.SIGKILL, f"the client on {self.mount} exited {status}"
            raise Failed("killed") from None
        if failure:
            raise Failed(*failure)
        return answer

    def __call__(self, *calls):
        self.begin(calls)
        return self.finish()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait(self.patience)
            self.process = None
