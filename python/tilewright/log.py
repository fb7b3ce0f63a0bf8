"""The log, which goes to stderr under the name that TileLang programs configure."""

from __future__ import annotations

import logging
import sys


class _CurrentStderr(logging.Handler):
    """Looks the stream up for each line, so that redirecting it later works."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


logger = logging.getLogger("tilelang.tilewright")
logger.setLevel(logging.INFO)
logger.propagate = False
logger.addHandler(_CurrentStderr())
logger.handlers[-1].setFormatter(logging.Formatter("%(asctime)s [tilewright] %(message)s", "%H:%M:%S"))


def set_log_level(level: int | str) -> None:
    """Takes a level of `logging`, or its name. Everything that Tilewright logs is at INFO."""
    logger.setLevel(level.upper() if isinstance(level, str) else level)
