"""Ctrl-C at any stage of a command: one message, and exit code 130."""

import atexit
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

INTERRUPTED = 130
_CLEANUP_TIMEOUT_SECONDS = 3


@contextmanager
def handle_interruption() -> Iterator[None]:
    """On SIGINT, unwind the block so that it removes its temporary files, and end the process.

    The signal decides the outcome, whichever exception reaches this block.
    """
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # A shell's background job.
        yield
        return
    interrupted = threading.Event()

    def raise_interrupt(_: int, frame: FrameType | None) -> None:
        interrupted.set()
        if importer := _find_importer(frame):  # An extension module aborts if its import raises.
            raise_on_resume(importer)
            return
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.unraisablehook = repeat_interrupt
        raise KeyboardInterrupt

    def raise_on_resume(frame: FrameType) -> None:
        sys.settrace(lambda *_: None)
        frame.f_trace = lambda frame, *_: raise_interrupt(signal.SIGINT, frame)

    def repeat_interrupt(unraisable: Any) -> None:
        """Raise again what Python discarded, as in JAX's garbage-collector callback."""
        if unraisable.exc_type is KeyboardInterrupt:
            raise_on_resume(sys._getframe(1))

    # Registered first, it runs after the libraries' exit handlers, which stop worker processes,
    # and before interpreter finalization, which is unsafe while XLA's threads run.
    atexit.register(lambda: interrupted.is_set() and _exit_interrupted())
    _start_watchdog()
    signal.signal(signal.SIGINT, raise_interrupt)
    try:
        yield
    except BaseException:
        if not interrupted.is_set():
            raise
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command is over, and only exits.


def _find_importer(frame: FrameType | None) -> FrameType | None:
    """Return the frame that began the outermost running import, if there is one."""
    importer = None
    while frame:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            importer = frame.f_back
        frame = frame.f_back
    return importer


def _start_watchdog() -> None:
    """End the process soon after SIGINT, even if the main thread is inside a long call to XLA."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())

    def wait_for_signal() -> None:
        while reader.recv(1)[0] != signal.SIGINT:
            pass
        while _find_importer(sys._current_frames().get(threading.main_thread().ident or 0)):
            time.sleep(0.05)
        time.sleep(_CLEANUP_TIMEOUT_SECONDS)
        _exit_interrupted()

    threading.Thread(target=wait_for_signal, daemon=True).start()


def _exit_interrupted() -> None:
    try:
        if os.isatty(2):
            os.write(2, b"\r\x1b[2K\x1b[?25h")  # Erase the spinner, and show the cursor again.
        os.write(2, b"Interrupted. Run the same command again to resume.\n")
    finally:
        os._exit(INTERRUPTED)
