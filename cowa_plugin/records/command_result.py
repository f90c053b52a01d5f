"""What a command returns, and the JSON document that `--json` writes. Keys are part of the schema."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cowa_plugin import __version__

SCHEMA_VERSION = 1
_PREFIX = b'{\n "schema_version": '


@dataclass(frozen=True)
class CommandResult:
    text: str = ""
    """The summary for standard output."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """The command's own keys in the JSON document."""
    errors: Sequence[str] = ()
    """The reasons for a nonzero `exit_status`."""
    exit_status: int = 0

    def format_json(self, command: str) -> str:
        header = {"schema_version": SCHEMA_VERSION, "cowa_plugin": __version__, "command": command}
        status = {"exit_status": self.exit_status, "errors": list(self.errors)}
        return json.dumps({**header, **status, **self.data, "text": self.text}, indent=1, default=str)


def is_result_file(path: Path) -> bool:
    """Return whether `path` is a JSON document of `CommandResult`, or empty, as from `mktemp`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(100).replace(b"\r", b"")
    return not start or (start.startswith(_PREFIX) and b'"cowa_plugin"' in start)
