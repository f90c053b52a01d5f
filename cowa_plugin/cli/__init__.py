"""The `cowa` command. Slow imports are deferred until the arguments have been parsed."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from cowa_plugin.cli.arguments import parse_arguments
from cowa_plugin.cli.messages import format_message, log_to_stderr
from cowa_plugin.errors import CowaError, PartialFailureError
from cowa_plugin.files import write_text
from cowa_plugin.records.command_result import CommandResult, is_result_file
from cowa_plugin.records.results import ResultStore

_STATUS_PREFIXES = {1: "error: ", 3: "gate failed: ", 130: ""}


def _execute_command(command: str, **arguments: Any) -> CommandResult:
    if command == "cache":
        from cowa_plugin import cache

        if arguments["action"] == "clear":
            cache.evict_entries(0)
        return CommandResult(cache.format_usage(), cache.measure_usage())
    if command == "report":
        from cowa_plugin.report import write_report

        return CommandResult(write_report(**arguments), _read_results(arguments["output_directory"]))
    if command == "list":
        from cowa_plugin.bench import listing

        names = {
            "methods": listing.METHODS.list_names(),
            "datasets": listing.DATASETS.list_names(),
            "backbones": listing.BACKBONES.list_names(),
            "presets": list(listing.PRESETS),
        }
        return CommandResult(listing.format_listing(arguments["category"]), names)

    from cowa_plugin.engine.allocator import keep_freed_memory

    keep_freed_memory()
    if command in ("run", "study"):
        from cowa_plugin.bench.experiment import Experiment
        from cowa_plugin.bench.studies import STUDIES
        from cowa_plugin.bench.sweep import run_sweep

        runner = STUDIES[arguments.pop("name")] if command == "study" else run_sweep
        experiment = Experiment(**arguments)
        return CommandResult(runner(experiment), _read_results(experiment.out))

    if command == "label":
        arguments["run_command"] = run_adapt_command
    # Each of the other commands is a class `<Name>Command` in its own module.
    module = import_module(f"cowa_plugin.commands.{command}")
    result = getattr(module, f"{command.title()}Command")(**arguments)()
    return CommandResult(result) if isinstance(result, str) else result


def run_adapt_command(argv: Sequence[str]) -> CommandResult:
    """Run `cowa adapt` for `cowa label`, without printing the result or overwriting a `--json` file."""
    arguments = {key: value for key, value in parse_arguments(argv).items() if key not in ("json", "quiet")}
    try:
        return _execute_command(**arguments)
    except CowaError as error:
        raise CowaError(format_message(str(error))) from None


def _read_results(directory: Path) -> dict[str, Any]:
    """Return the JSON keys for an output directory: its path, and the scores of its finished runs."""
    results = [asdict(replace(result, details={})) for result in ResultStore(directory).list_finished()]
    return {"out": directory, "results": results}


def _try_execute_command(arguments: dict[str, Any], is_quiet: bool) -> CommandResult:
    try:
        with _handle_sigterm_as_interrupt(), log_to_stderr(is_quiet):
            return _execute_command(**arguments)
    except PartialFailureError as error:
        return CommandResult(error.output, errors=[str(error), *error.failures], exit_status=1)
    except (CowaError, OSError) as error:
        return CommandResult(errors=[str(error)], exit_status=1)
    except KeyboardInterrupt:
        message = "interrupted; rerun the command to resume from the last saved epoch"
        return CommandResult(errors=[message], exit_status=130)


@contextmanager
def _handle_sigterm_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _print_output(text: str) -> None:
    """Print `text` in the encoding of standard output, which on Windows may not cover Unicode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not "→".encode(encoding, "ignore"):
        text = text.replace("→", ">")
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `cowa` command.

    Args:
        argv: The arguments without the program name. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 on an error, 3 if a gate fails, 130 if interrupted.

    Raises:
        SystemExit: On a usage error (status 2), or after `--help` or `--version` (status 0).
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # Otherwise downloads send usage data.
    try:
        return _run_command(parse_arguments(sys.argv[1:] if argv is None else argv))
    except (CowaError, OSError) as error:
        print(f"cowa: error: {format_message(str(error))}", file=sys.stderr)
        return 1


def _run_command(arguments: dict[str, Any]) -> int:
    """Execute a command, write its result to the requested outputs, and return its exit status."""
    json_path, is_quiet = arguments.pop("json", None), arguments.pop("quiet", False)
    prints_json = json_path == Path("-")
    if json_path and not prints_json and json_path.exists() and not is_result_file(json_path):
        raise CowaError(f"--json must be -, a new file or an earlier result, but {json_path} is none of them")
    with redirect_stdout(sys.stderr if prints_json else sys.stdout):  # Third-party code may print.
        result = _try_execute_command(arguments, is_quiet)
    result = replace(result, errors=list(map(format_message, result.errors)))
    if prints_json:
        print(result.format_json(arguments["command"]), flush=True)
    elif result.text and not is_quiet:
        _print_output(result.text)
    if result.errors:
        print(f"cowa: {_STATUS_PREFIXES[result.exit_status]}" + "\n  ".join(result.errors), file=sys.stderr)
    if json_path and not prints_json:
        write_text(json_path.resolve(), result.format_json(arguments["command"]) + "\n")
    return result.exit_status
