"""`cowa label`: serve the labeling page of an adaptation, and adapt again on request."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from filelock import Timeout

from cowa_plugin.commands.label_session import LabelingSession
from cowa_plugin.errors import CowaError, escape_control_characters
from cowa_plugin.files import create_lock
from cowa_plugin.records.adaptation import SUMMARY_FILENAME, Adaptation
from cowa_plugin.records.command_result import CommandResult
from cowa_plugin.records.queries import QUERY_SET_FILENAME, QuerySet, get_labeling_directory

logger = logging.getLogger(__name__)

LOCK_FILENAME = ".label.lock"
MAX_PORT = 65535
_ADAPTATION_MODULES = ("cowa_plugin.commands.adapt", "scipy.stats", "timm")  # Imported while the user labels.


@dataclass(frozen=True, kw_only=True)
class LabelCommand:
    output_directory: Path
    port: int = 0
    run_command: Callable[[Sequence[str]], object]
    """Executes a `cowa` command in this process, given its arguments."""

    def __call__(self) -> CommandResult:
        with self.start_server() as (session, url):
            with suppress(KeyboardInterrupt):
                logger.warning("open %s to label the images, and press Ctrl-C here to stop", url)
                for name in _ADAPTATION_MODULES:
                    import_module(name)
                while True:  # Adaptations run in the main thread, which receives Ctrl-C.
                    session.run_next_adaptation()
            labels_path, directory = session.labels_path.resolve(), session.latest_round.directory.resolve()
        text = escape_control_characters(f"labels: {labels_path}; latest adaptation: {directory}")
        return CommandResult(text, {"labels": labels_path, "out": directory})

    @contextmanager
    def start_server(self) -> Iterator[tuple[LabelingSession, str]]:
        """Change to the working directory of the adaptation, and yield the session and the page's URL."""
        if not 0 <= self.port <= MAX_PORT:
            raise CowaError(f"`port` must be from 0 to {MAX_PORT}, got {self.port}")
        if not find_spec("flask"):
            raise CowaError("cowa label requires Flask: pip install 'cowa_plugin[label]'")
        from cowa_plugin.commands.label_server import serve_page

        directory = get_labeling_directory(self.output_directory).resolve()
        working_directory = _find_working_directory(directory)
        with ExitStack() as stack:
            try:
                stack.enter_context(create_lock(directory, LOCK_FILENAME, wait=False))
            except Timeout:
                raise CowaError(f"another cowa label command is serving {directory}") from None
            stack.enter_context(chdir(working_directory))
            if directory.is_relative_to(working_directory):
                directory = directory.relative_to(working_directory)
            session = LabelingSession(directory, self.run_command)
            yield session, stack.enter_context(serve_page(session, self.port))


def _find_working_directory(directory: Path) -> Path:
    """Return the directory in which `cowa adapt` wrote `directory`, if its paths are still valid."""
    if not (directory / SUMMARY_FILENAME).exists():
        raise CowaError(f"{directory} is not the `out` of a finished cowa adapt command")
    remedy = f"repeat the cowa adapt command, which reuses the results in {directory}"
    if not (directory / QUERY_SET_FILENAME).exists():
        adaptation = Adaptation.read(directory)
        if adaptation.questions:
            raise CowaError(f"{QUERY_SET_FILENAME} is missing; {remedy}")
        raise CowaError(f"{directory} has no queries; adapt with `method=cowa+`, not {adaptation.method}")
    query_set = QuerySet.read(directory)
    working_directory = (directory / query_set.working_directory).resolve()
    paths = query_set.random_order if query_set.has_images else ["."]
    if not working_directory.is_dir() or not any((working_directory / path).exists() for path in paths):
        raise CowaError(f"{working_directory / paths[0]} does not exist; if files have moved, {remedy}")
    return working_directory
