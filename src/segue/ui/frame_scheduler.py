"""Frame rate limiting for terminal rendering."""

import asyncio
from collections.abc import Callable

_FRAME_INTERVAL_SECONDS = 0.03


class FrameScheduler:
    """Coalesces redraw requests into one frame. No timer runs unless a frame is requested."""

    def __init__(self, draw_frame: Callable[[], object]) -> None:
        self._draw_frame = draw_frame
        self._timer: asyncio.TimerHandle | None = None

    def request_frame(self, max_delay: float = _FRAME_INTERVAL_SECONDS) -> None:
        loop = asyncio.get_running_loop()
        if self._timer is None or self._timer.when() > loop.time() + max_delay:
            self.cancel_frame()
            self._timer = loop.call_later(max_delay, self._on_timer)

    def cancel_frame(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _on_timer(self) -> None:
        self._timer = None
        self._draw_frame()
