"""Ctrl-C, held back while the weights and the count of batches disagree."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


class Shield:
    """Within `with shield`, an interrupt waits for the end of the block. That holds only while it is `installed`."""

    def __init__(self) -> None:
        self._holds = self._pending = False

    def __enter__(self) -> None:
        self._holds = True

    def __exit__(self, kind: object, *exception: object) -> None:
        self._holds = False
        if self._pending and kind is None:
            self._pending = False
            raise KeyboardInterrupt

    def _interrupted(self, *signal_and_frame: object) -> None:
        if not self._holds:
            raise KeyboardInterrupt
        self._pending = True

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Take the place of Python's own handler. A program's handler stays, and other threads get no signals."""
        is_main = threading.current_thread() is threading.main_thread()
        if takes_over := is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupted)
        try:
            yield
        finally:
            if takes_over:
                signal.signal(signal.SIGINT, signal.default_int_handler)
