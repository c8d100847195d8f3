"""How fast a run trains, and how much of its time it waits for data."""

import logging
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

_HIGH_SHARE = 0.2
# Long enough that a slow epoch start, or a cold file cache, is no reason for advice.
_WATCHED_SECONDS = 60


class Throughput:
    """The wait is the host's. A GPU may work through its queue meanwhile, so a small share costs nothing."""

    def __init__(self, advice: Callable[[], str]) -> None:
        self._advice: Callable[[], str] | None = advice
        self._since = time.monotonic()
        self._watched: tuple[float, float] | None = None  # The first stretch holds the start, and is left out.

    def restart(self) -> None:
        """The time since the last reading was not spent on training."""
        self._since = time.monotonic()

    def read(self, samples: int, waited: float) -> dict[str, float]:
        """From the samples, and the seconds of waiting, since the last reading."""
        seconds, self._since = time.monotonic() - self._since, time.monotonic()
        waited = min(waited, seconds)
        self._watched = (self._watched[0] + seconds, self._watched[1] + waited) if self._watched else (0, 0)
        if self._watched[0] >= _WATCHED_SECONDS:
            share, self._watched = self._watched[1] / self._watched[0], (0, 0)
            if share > _HIGH_SHARE and self._advice is not None:
                log.warning("The run waits for data %.0f%% of the time; %s.", 100 * share, self._advice())
                self._advice = None
        return {"speed/samples_per_second": samples / seconds, "speed/data_wait_share": waited / seconds}
