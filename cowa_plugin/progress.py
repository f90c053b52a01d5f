"""Progress bars, on standard error."""

import logging
import sys
import weakref
from collections import deque

from tqdm import tqdm

_latest_bar: deque[weakref.ref[tqdm]] = deque(maxlen=1)


def create_progress_bar(label: str, total: int, unit: str) -> tqdm:
    """Return a progress bar. It redraws every 30 seconds if standard error is not a terminal."""
    redraw_seconds = 0.1 if sys.stderr.isatty() else 30
    is_quiet = logging.getLogger("cowa_plugin").level > logging.INFO
    options = {} if total and not is_quiet else {"disable": True}
    bar = tqdm(
        desc=label,
        total=total,
        unit=unit,
        mininterval=redraw_seconds,
        maxinterval=60,
        dynamic_ncols=True,
        **options,
    )
    _latest_bar.append(weakref.ref(bar))
    return bar


def get_current_progress() -> tuple[str, float] | None:
    """Return the label and completed fraction of the latest progress bar, or `None` if it is closed."""
    bar = _latest_bar[0]() if _latest_bar else None
    return None if bar is None or bar.disable else (bar.desc, bar.n / bar.total)
