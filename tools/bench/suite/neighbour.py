"""A job that only burns CPU. Ten times a second it prints the time and the work done so far.

The suite sends this file's text to the server's host, so it imports nothing of ours.
"""

import contextlib
import os
import time
from pathlib import Path


def main() -> None:
    # With autogroup, a session is weighed as a whole, and this job is alone in its session.
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(os.nice(0)))
    done, next_report = 0, 0.0
    while True:
        sum(range(2000))
        done += 1
        if (now := time.time()) >= next_report:
            print(now, done, flush=True)
            next_report = now + 0.1


if __name__ == "__main__":
    main()
