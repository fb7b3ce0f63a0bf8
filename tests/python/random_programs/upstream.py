"""TileLang itself as a second judge. The model shares our beliefs about the language; this does not.

It runs on a GPU, in processes that never import Tilewright, as both answer to `tilelang`.
"""

import contextlib
import functools
import logging
import os
import re
import signal
import sys

TARGET = "upstream"
FOLDER = "RANDOM_PROGRAMS_UPSTREAM"  # The variable that tells each process where TileLang is installed.
VERSION = "0.1.15"
SECONDS_TO_COMPILE, SECONDS_TO_RUN = 20, 5
#: What a program may do that TileLang gets wrong. Each key is a case in docs/compatibility.md, which says why.
KNOWN_FAULTS = {}


class RefusedError(Exception):
    """TileLang does not compile the program, so it has no opinion."""


@functools.cache
def load():
    sys.path.insert(0, os.environ[FOLDER])
    os.environ.setdefault("TILELANG_EXECUTION_BACKEND", "nvrtc")  # Several times as quick as the default's nvcc.
    import tilelang

    if "tilewright" in sys.modules or tilelang.__version__ != VERSION:
        raise ImportError(f"{os.environ[FOLDER]} does not hold TileLang {VERSION}")
    logging.disable()
    return tilelang


@contextlib.contextmanager
def time_limit(timer, seconds):
    """The signal ends the process. No handler would run while that waits for the GPU."""
    signal.setitimer(timer, seconds)
    try:
        yield
    finally:
        signal.setitimer(timer, 0)


def compiled(trace, source):
    try:
        return load().compile(trace(source))
    except Exception as error:
        raise RefusedError(str(error).strip()[-2000:]) from None


def known_fault(source):
    """The first that the program may have met."""
    return next((case for case, mark in KNOWN_FAULTS.items() if re.search(mark, source)), None)
