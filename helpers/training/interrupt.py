"""Hold back Ctrl-C until a step ends. In the middle of one, only some weights have been updated."""

import signal
import threading
import time
from types import FrameType

PATIENCE_S = 3.0  # presses closer together than this count as one


class DeferredInterrupt:
    """Inside the `with` block, Ctrl-C only sets `pressed`. A second, later one is not held back."""

    def __init__(self) -> None:
        self.pressed_at: float | None = None
        self.previous = signal.getsignal(signal.SIGINT)
        # Only the main thread gets signals, and a process that ignores Ctrl-C should keep doing so.
        self.listens = callable(self.previous) and (
            threading.current_thread() is threading.main_thread()
        )

    @property
    def pressed(self) -> bool:
        return self.pressed_at is not None

    def note(self, number: int, frame: FrameType | None) -> None:
        if self.pressed_at is None:
            self.pressed_at = time.monotonic()
        elif time.monotonic() - self.pressed_at > PATIENCE_S:
            raise KeyboardInterrupt

    def __enter__(self) -> "DeferredInterrupt":
        if self.listens:
            signal.signal(signal.SIGINT, self.note)
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if self.listens:
            signal.signal(signal.SIGINT, self.previous)
        if self.pressed and error_type is None:
            raise KeyboardInterrupt  # too late to stop this run, but it must stop the next
