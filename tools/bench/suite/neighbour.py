"""A job that only burns CPU. Ten times a second it prints the time and the work done so far.

The suite sends this file's text to the server's host, so it imports nothing of ours.
"""

import time


def main() -> None:
    done, next_report = 0, 0.0
    while True:
        sum(range(2000))
        done += 1
        if (now := time.time()) >= next_report:
            print(now, done, flush=True)
            next_report = now + 0.1


if __name__ == "__main__":
    main()
