"""Write the library's log records and errors to standard error, with parameter names shown as flags."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cowa_plugin.cli.arguments import list_flags
from cowa_plugin.errors import escape_control_characters

_PARAMETER_PATTERN = re.compile(r"`(\w+)(?:=([^`]+))?`")


def format_message(message: str) -> str:
    """Escape control characters, and replace `name` and `name=value` with the flag of that name, if any."""
    flags = list_flags()

    def format_parameter(match: re.Match[str]) -> str:
        flag = "--" + match[1].replace("_", "-")
        return " ".join(filter(None, [flag, match[2]])) if flag in flags else match[0]

    return escape_control_characters(_PARAMETER_PATTERN.sub(format_parameter, message))


class _MessageFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"cowa: {format_message(record.getMessage())}"


@contextmanager
def log_to_stderr(is_quiet: bool = False) -> Iterator[None]:
    """Write the package's records to standard error: from level INFO, or WARNING if `is_quiet`."""
    logger = logging.getLogger("cowa_plugin")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_MessageFormatter())
    previous_level = logger.level
    logger.setLevel(logging.WARNING if is_quiet else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
