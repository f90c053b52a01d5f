"""Read `--images`: a directory, an image list, a table or one image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cowa_plugin.data.decoding import drop_corrupt_images
from cowa_plugin.data.directories import read_directory
from cowa_plugin.data.domain import NO_LABEL, Domain
from cowa_plugin.data.formats import is_image
from cowa_plugin.data.labels import check_source_labels, resolve_target_labels
from cowa_plugin.data.parsers.image_lists import read_image_list
from cowa_plugin.data.parsers.label_files import read_labeled_directory
from cowa_plugin.engine.pipelines import InputPipeline
from cowa_plugin.errors import CowaError

type LoadedImages = tuple[Domain, dict[str, str]]
"""The images, and the decoding error of each skipped path."""


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """The options that `train`, `adapt`, `evaluate` and `predict` share."""

    images: Path
    root: Path | None = None
    skip_broken: bool = False
    device: str | None = None

    def read_target_images(self, classes: Sequence[str], pipeline: InputPipeline) -> LoadedImages:
        """Read images whose labels are optional. Any labels are mapped to `classes`."""
        if self._is_image_list():
            domain = read_image_list(self.images, self._get_roots(), classes, require_labels=False)
        else:
            domain = (
                read_directory(self.images) if self.images.is_dir() else Domain((self.images,), (NO_LABEL,))
            )
        return self._skip_corrupt_images(
            resolve_target_labels(domain, classes, self.images), lambda: pipeline
        )

    def read_source_images(self, get_pipeline: Callable[[], InputPipeline]) -> LoadedImages:
        """Read labeled images, whose labels define the classes."""
        if self._is_image_list():
            domain = read_image_list(self.images, self._get_roots())
        elif self.images.is_dir():
            domain = read_labeled_directory(self.images)
        else:
            raise CowaError(f"--images must be a directory, a list or a table, got one image: {self.images}")
        domain, skipped_images = self._skip_corrupt_images(domain, get_pipeline)
        check_source_labels(domain, self.images)
        return domain, skipped_images

    def _get_roots(self) -> list[Path]:
        return [self.root] if self.root else []

    def _is_image_list(self) -> bool:
        if not self.images.exists():
            raise CowaError(f"--images {self.images} does not exist")
        is_list = self.images.is_file() and not is_image(self.images)
        if self.root and not (is_list and self.root.is_dir()):
            raise CowaError(
                f"--root must be a directory and --images a list or table, got {self.root} and {self.images}"
            )
        return is_list

    def _skip_corrupt_images(self, domain: Domain, get_pipeline: Callable[[], InputPipeline]) -> LoadedImages:
        """Apply `skip_broken`. The input pipeline detects corrupt images, so that none is decoded twice."""
        return (
            drop_corrupt_images(domain, get_pipeline().find_corrupt_images)
            if self.skip_broken
            else (domain, {})
        )
