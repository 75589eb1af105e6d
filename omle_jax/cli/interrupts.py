"""Ctrl-C that always ends the command, wherever it lands.

Python raises it in whatever code is running. An import turns it into another error, and a
destructor or a garbage collector's callback drops it.
"""

import _thread
import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

INTERRUPTED = 130
_SECONDS_BETWEEN_TRIES = 0.1
_LONGEST_IMPORT = 3.0  # seconds


def exit_on_interrupt() -> None:
    """From now on Ctrl-C ends the process at once, as suits a time when nothing needs saving."""
    # A background job is started with the signal ignored.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Within, Ctrl-C raises KeyboardInterrupt: outside imports, and again until it is handled."""
    if signal.getsignal(signal.SIGINT) is not _exit:
        yield
        return
    pressed, over = math.inf, threading.Event()  # when it was first pressed

    def repeat() -> None:
        while not over.wait(_SECONDS_BETWEEN_TRIES):
            if pressed < math.inf:
                _thread.interrupt_main()

    def interrupt(_: int, frame: FrameType | None) -> None:
        nonlocal pressed
        pressed = min(pressed, time.monotonic())
        waits = _is_importing(frame) and time.monotonic() < pressed + _LONGEST_IMPORT
        if not (over.is_set() or waits or _is_handled(sys.exception())):
            raise KeyboardInterrupt

    def unraisable(dropped: "sys.UnraisableHookArgs") -> None:
        if not isinstance(dropped.exc_value, KeyboardInterrupt):
            sys.__unraisablehook__(dropped)

    repeater = threading.Thread(target=repeat, daemon=True)
    repeater.start()
    sys.unraisablehook = unraisable
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        over.set()
        repeater.join()
        signal.signal(signal.SIGINT, signal.SIG_IGN if pressed < math.inf else _exit)
    if pressed < math.inf:
        raise KeyboardInterrupt


@contextlib.contextmanager
def single_interrupt() -> Iterator[None]:
    """Raise Ctrl-C once, for work that catches it and goes on, within `interruptible`."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or usual is signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _exit(*_: object) -> None:
    with contextlib.suppress(OSError):
        os.write(2, b"Interrupted.\n")
    os._exit(INTERRUPTED)


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


def _is_handled(error: BaseException | None) -> bool:
    """Whether the running code is cleaning up after Ctrl-C, and so may be saving episodes."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
