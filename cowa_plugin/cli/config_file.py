"""Read the flags of `cowa run` from a TOML file that has them as keys, or from a run's `result.json`."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cowa_plugin.bench.repetition import is_run_record, read_run_arguments
from cowa_plugin.errors import CowaError, create_choice_error
from cowa_plugin.files import read_text

BUNDLED_CONFIG_DIRECTORY = Path(__file__).with_name("configs")
_PATH_FLAGS = ("root", "out", "class-names", "source-model")


def read_config_arguments(name: str, nargs_by_flag: Mapping[str, object]) -> list[str]:
    """Convert the config `name`, a path or a bundled name such as `table1`, to command-line arguments."""
    bundled_paths = {path.stem: path for path in sorted(BUNDLED_CONFIG_DIRECTORY.glob("*.toml"))}
    path = Path(name) if Path(name).is_file() else bundled_paths.get(name)
    if path is None:
        raise CowaError(f"--config must be a file or one of {', '.join(bundled_paths)}, got {name}")
    table = _read_table(path)
    arguments = []
    for key, value in table.items():
        flag = key.replace("_", "-")
        if flag not in nargs_by_flag:
            raise CowaError(f"{path}: {create_choice_error('key', key, nargs_by_flag)}")
        is_boolean = nargs_by_flag[flag] == 0
        if is_boolean != isinstance(value, bool):
            raise CowaError(
                f"{path}: {key} {'must' if is_boolean else 'cannot'} be true or false, got {value!r}"
            )
        if is_boolean:
            if value:
                arguments.append(f"--{flag}")
        elif flag in _PATH_FLAGS and isinstance(value, str):
            resolved_path = path.parent / Path(value).expanduser()
            is_model_name = flag == "source-model" and not resolved_path.exists()
            arguments.append(f"--{flag}={value if is_model_name else resolved_path}")
        else:
            value = list(_flatten_table(value)) if isinstance(value, dict) else value
            items = value if isinstance(value, list) else [value]
            if len(items) > 1 and nargs_by_flag[flag] is None:
                raise CowaError(f"{path}: {key} takes one value, got {len(items)}")
            arguments += [f"--{flag}={item}" for item in items] or [f"--{flag}"]
    return arguments


def _read_table(path: Path) -> dict[str, Any]:
    if is_run_record(path):
        return read_run_arguments(path)
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise CowaError(f"{path} is not TOML: {error}") from None
    if not table:
        raise CowaError(f"{path} is empty")
    return table


def _flatten_table(table: dict[str, object], prefix: str = "") -> Iterator[str]:
    """Yield `dotted.key=value` for each leaf of `table`."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={value}"
