"""`analysis.json`: t-SNE embeddings of source and target features, before and after one run."""

from dataclasses import asdict, dataclass
from pathlib import Path

from cowa_plugin.errors import CowaError
from cowa_plugin.files import read_json, write_json

ANALYSIS_FILENAME = "analysis.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class TsneEmbedding:
    a_distance: float | None
    """`None` if there are no source images, or too few."""
    points: list[list[float]]
    """The (x, y) coordinates of each sampled image, source images first."""


@dataclass(frozen=True)
class Analysis:
    source_count: int
    """The number of points from the source domain."""
    labels: list[int]
    """The true label of each point, negative for an unknown or unlabeled image."""
    before: TsneEmbedding
    after: TsneEmbedding

    def write(self, directory: Path) -> None:
        write_json(directory / ANALYSIS_FILENAME, {"format_version": FORMAT_VERSION} | asdict(self))

    @classmethod
    def read(cls, directory: Path) -> Analysis | None:
        """Return the analysis in the run `directory`, or `None` if it has none."""
        if not (path := directory / ANALYSIS_FILENAME).exists():
            return None
        record = read_json(path, FORMAT_VERSION)
        try:
            embeddings = TsneEmbedding(**record["before"]), TsneEmbedding(**record["after"])
            return cls(record["source_count"], record["labels"], *embeddings)
        except KeyError, TypeError:
            raise CowaError(f"{path} is corrupt; delete it, and repeat the run with `analyse`") from None
