"""The faults, and how each is aimed at a call that PE 0's client is making.

Most calls take microseconds. So PE 1's daemon is first paused, just before the call or at a random
moment within it. If the client is then asleep in its call, the fault is certain to hit it in flight.
"""
import os
import signal
import subprocess
import threading

from lib import *
from program import Failed

# Each fault, and how a call may fail because of it. EHOSTDOWN is always allowed: the job's
# timeout is so short that a pause, or a busy machine, can outlast it.
FAULTS = {
    "timeout": {"ETIMEDOUT", "EINTR", "gave up"},
    "SIGALRM": {"EINTR"},
    "SIGINT": {"EINTR", "ECANCELED"},
    "kill": {"killed", "ECANCELED"},
    "stopped peer": set(),
    "lost link": set(),
}
OUTAGES = "stopped peer", "lost link"
SIGNALS = {"timeout": signal.SIGALRM, "SIGALRM": signal.SIGALRM, "SIGINT": signal.SIGINT, "kill": signal.SIGKILL}
GIVING_UP = 0.85  # the seconds after a signal or a timeout within which a daemon abandons what it can
DAEMONS = [status(mount)["daemon"]["pid"] for mount in M]


def await_states(mounts, wanted):
    """Waits for each mount's view of the PEs. It looks seldom, since many rows are waiting at once."""
    deadline = time.monotonic() + 20 * SLOWDOWN
    while True:
        views = [status(mount)["pes"] for mount in mounts]
        if wanted([[pe["state"] for pe in view] for view in views]):
            return
        assert time.monotonic() < deadline, f"the PEs stay as they are: {[[(pe['state'], pe['reason']) for pe in view] for view in views]}"
        time.sleep(0.1)


class Strike:
    """One try at hitting a call with a fault.

    paused is the PE whose daemon holds the call up, or None to take the chance that the call is
    still running. With early, the pause begins before the call. A brief pause ends while the daemon
    is still giving the call time to finish. Any other lasts until the call has been given up.
    """

    def __init__(self, fault, random, paused, early=False, brief=False):
        self.fault, self.paused, self.early, self.brief = fault, paused, early, brief
        self.fraction, self.limit, self.length = random.random(), random.uniform(0.02, 0.06) * SLOWDOWN, random.uniform(0.02, 0.12)
        self.hit, self.outcome, self.ending = False, "not reached", None
        self.returned = threading.Event()

    def make(self, client, calls, usual_seconds):
        """Makes the calls, and returns as soon as they do. The fault may last longer: see wait."""
        moment = 0 if self.early else self.fraction * usual_seconds
        has_limit = self.fault == "timeout" and calls[0][0] == "line"
        if has_limit:
            _, text, *rest = calls[0]
            calls = [("line", f"{text} timeout={moment + 1e-6 if self.paused is None else self.limit:.6f}", *rest)]
        if self.early:
            self.pause()
        client.begin(calls, gives_up=self.fault == "timeout")
        time.sleep(moment)
        if self.paused is not None:
            self.pause()
            self.hit = client.is_blocked(self.limit / 2)
        signalled = self.fault in SIGNALS and not has_limit and (self.hit or self.paused is None)
        if signalled:
            client.process.send_signal(SIGNALS[self.fault])
        if self.paused is not None:
            self.ending = background(self.go_on)
        try:
            self.outcome, answer = "success", client.finish()
            return answer
        except Failed as failure:
            self.outcome = failure.why
            raise
        finally:
            self.returned.set()
            if signalled and self.fault == "kill":  # the answer may have come first
                client.stop()

    def pause(self):
        os.kill(DAEMONS[self.paused], signal.SIGSTOP)

    def go_on(self):
        """Runs the rest of the fault, while the caller is already trying to carry on."""
        resume = lambda: os.kill(DAEMONS[self.paused], signal.SIGCONT)
        if self.hit and self.fault == "lost link":
            subprocess.run(os.environ["CUT_LINK"].split(), check=True)
            resume()  # so PE 1 carries out what it had received, and its answers are lost
        if self.hit and self.fault == "lost link" and os.environ["TRANSPORT"] == "verbs":
            self.returned.wait(20 * SLOWDOWN)  # only data takes that link, so PE 1 may never be called down
        elif self.hit and self.fault in OUTAGES:
            await_states(M[:1], lambda states: states[0][1] == "down")
        elif self.hit and not self.brief:
            self.returned.wait(self.limit + GIVING_UP)
        if self.hit:
            time.sleep(self.length)  # so that the caller's next write is made while the old one is still on its way
        if self.hit and self.fault == "lost link":
            subprocess.run(os.environ["MEND_LINK"].split(), check=True)
        resume()

    def wait(self):
        """Returns when the fault is over."""
        if self.ending:
            self.ending.result()
        await_states(M, lambda states: states == [["up"] * 3] * 3)
