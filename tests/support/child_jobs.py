"""Functions that the tests of child processes call there. They import little, so that a child starts fast."""

import os
import sys
import time


def chatter(text):
    print(text)
    os.write(2, b"\x80 on descriptor 2\n")
    return sys.stdin.read()


def say_and_abort():
    from xla_backend.support.child_process import forbid_core_dump

    forbid_core_dump()
    print("last words")
    os.abort()


def hang():
    time.sleep(600)


def hang_without_timer():
    import faulthandler

    faulthandler.cancel_dump_traceback_later()
    hang()


def start_sleeper(fifo):
    """Leave a process behind that holds the pipe open."""
    import subprocess

    with open(fifo, "wb") as file:
        subprocess.Popen(["sleep", "600"], stdout=file)


def has_site():
    return "site" in sys.modules
