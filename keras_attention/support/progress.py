"""Showing that long work goes on. Short work shows nothing."""

import sys
import threading
import time

import keras

QUIET_SECONDS = 3.0
LOG_SECONDS = 15.0  # Between two lines, where each stays: in a log or a notebook.


class Progress:
    """A context in which `status` and the time so far are written to stderr.

    A thread writes them, since one step may take minutes.
    `keras.config.disable_interactive_logging()` silences it.
    """

    def __init__(self, title: str) -> None:
        self.status = ""
        self._title, self._is_over = title, threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> "Progress":
        self._start = time.monotonic()
        self._is_silent = not keras.config.is_interactive_logging_enabled()  # Each thread's own.
        self._thread.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.status = "stopped" if error else "done"
        self._is_over.set()
        self._thread.join()

    def _show(self) -> None:
        if self._is_silent or self._is_over.wait(QUIET_SECONDS):
            return
        is_terminal = sys.stderr.isatty()
        while True:
            is_over = self._is_over.is_set()
            line = f"{self._title}: {self.status} ({time.monotonic() - self._start:.0f} s)"
            sys.stderr.write(f"\r{line}\x1b[K" + "\n" * is_over if is_terminal else f"{line}\n")
            sys.stderr.flush()
            if is_over:
                return
            self._is_over.wait(1.0 if is_terminal else LOG_SECONDS)
