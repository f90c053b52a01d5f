"""`questions.json`: what the labeling page needs from an adaptation. Field names are part of the format."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from cowa_plugin.errors import CowaError
from cowa_plugin.files import read_json, write_json

FORMAT_VERSION = 1
QUERY_SET_FILENAME = "questions.json"
QUERY_PAGE_FILENAME = "questions.html"
ROUNDS_DIRECTORY_NAME = "rounds"


@dataclass(frozen=True, kw_only=True)
class QuerySet:
    """Images are identified by their path in `predictions.csv`. A label is an index into `classes`."""

    argv: list[str]
    """The arguments of the `cowa adapt` command, without `--out`."""
    working_directory: str
    """The directory in which it ran. It is relative to the output directory if it contains that."""
    classes: list[str]
    """The text that denotes each class in a label table."""
    unknown_label: int | None
    """The last index of `classes` in an open set, and otherwise `None`."""
    has_images: bool
    intensity_range: list[float] | None
    candidates: dict[str, list[int]]
    """The most probable labels of each query, in query order."""
    labels: dict[str, int]
    """The user-provided labels that the adaptation received."""
    random_order: list[str]
    """The images that can be in the held-out sample, in sampling order."""
    holdout_count: int
    """The number of `labels` in the held-out sample."""

    def write(self, directory: Path) -> None:
        write_json(directory / QUERY_SET_FILENAME, {"format_version": FORMAT_VERSION} | asdict(self))

    @classmethod
    def read(cls, directory: Path) -> QuerySet:
        path = directory / QUERY_SET_FILENAME
        record = read_json(path, FORMAT_VERSION)
        del record["format_version"]
        with suppress(KeyError, TypeError):
            if record["argv"][:1] in ([], ["adapt"]):
                return cls(**record)
        raise CowaError(f"{path} is corrupt; repeat the cowa adapt command to regenerate it")


def get_labeling_directory(directory: Path) -> Path:
    """Return the directory to pass to `cowa label`: for `OUT/rounds/2`, that is `OUT`."""
    parent = directory.resolve().parent
    is_round = parent.name == ROUNDS_DIRECTORY_NAME and (parent.parent / QUERY_SET_FILENAME).exists()
    return parent.parent if is_round else directory
