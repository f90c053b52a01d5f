"""Deterministic image preprocessing, and the random crops used in training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from cowa_plugin import limits
from cowa_plugin.errors import CowaError, create_choice_error

RESIZE_MODES = ("squash", "shorter")
INTERPOLATIONS = tuple(mode.name.lower() for mode in Image.Resampling)
_MAX_ASPECT_RATIO = 16  # Longer images are center-cropped before resizing, to bound memory use.
# Other fields are stored only if they differ from the default, so that hashes in `job.json` stay valid.
_ALWAYS_STORED_FIELDS = ("resize", "crop", "mean", "std", "scales")


@dataclass(frozen=True)
class Preprocessing:
    """Resize, center-crop, scale to [0, 1], and normalize.

    Args:
        resize: The image size after resizing, in pixels.
        crop: The size of the square center crop.
        mean: One mean, or one per channel.
        std: One standard deviation, or one per channel.
        scales: (crop, size) pairs that the backbone averages over. `(176, 224)` resizes the central
            176 pixels to 224.
        resize_mode: `squash` resizes both sides. `shorter` resizes the shorter side and keeps the
            aspect ratio.
        interpolation: The lowercase name of a Pillow resampling filter.
        round_margin: Round a crop offset of 5.5 to 6, like torchvision, instead of 5, like transformers.
        grey: Whether the network takes one channel.
        source: The origin of these values, for display.
        intensity_range: The values that are black and white in images with more than 8 bits per channel.
            If empty, it is inferred from each dataset. If `None`, it is inferred from each image, as for
            models of format 3 and earlier.
        full_decoding: Decode a large JPEG at full size, as an imported model's own pipeline does.

    Raises:
        CowaError: If a value is out of range or a name is unknown.
    """

    resize: int = 256
    crop: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    scales: tuple[tuple[int, int], ...] = ()
    resize_mode: str = "squash"
    interpolation: str = "bilinear"
    round_margin: bool = False
    grey: bool = False
    source: str = field(default="", compare=False)
    intensity_range: tuple[float, ...] | None = ()
    full_decoding: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        limits.check_limit(
            max(self.resize, *self.sizes), limits.MAX_IMAGE_SIZE, "the model's input", "pixels per side"
        )
        if not 0 < self.crop <= self.resize:
            raise CowaError(f"the crop size must be between 1 and `resize` ({self.resize}), got {self.crop}")
        statistics = torch.tensor([*self.mean, *self.std])
        if {len(self.mean), len(self.std)} - {1, 3} or not statistics.isfinite().all() or min(self.std) <= 0:
            raise CowaError(
                "`mean` and `std` must each be one or three finite numbers, with `std` above 0, "
                f"got {self.mean} and {self.std}"
            )
        if self.resize_mode not in RESIZE_MODES:
            raise create_choice_error("resize mode", self.resize_mode, RESIZE_MODES)
        if self.interpolation not in INTERPOLATIONS:
            raise create_choice_error("interpolation", self.interpolation, INTERPOLATIONS)
        levels = self.intensity_range
        if levels and not (len(levels) == 2 and -math.inf < levels[0] < levels[1] < math.inf):
            raise CowaError(f"`intensity_range` must be two finite, increasing numbers, got {levels}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"intensity_range": None} | state)  # Earlier versions pickled no range.

    @property
    def sizes(self) -> list[int]:
        """The image sizes that the network receives."""
        return [size for _, size in self.scales] or [self.crop]

    @property
    def training_crop(self) -> int:
        """The random crop size. It is reduced if a multi-scale backbone is tested on the full image."""
        return self.crop * 7 // 8 if self.scales and self.crop == self.resize else self.crop

    def get_crop_offset(self, side: int) -> int:
        """Return the offset of the center crop along an axis of `side` pixels."""
        return round((side - self.crop) / 2) if self.round_margin else (side - self.crop) // 2

    def resize_image(self, image: Image.Image) -> Image.Image:
        """Resize `image` to a square, with the center crop at `get_crop_offset(resize)`."""
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.resize_mode == "squash":
            return image.resize((self.resize, self.resize), resampling)
        shorter = min(image.size)
        left, top = (max(0, side - _MAX_ASPECT_RATIO * shorter) // 2 for side in image.size)
        image = image.crop((left, top, image.width - left, image.height - top))
        width, height = (self.resize * side // shorter for side in image.size)
        left, top = (
            self.get_crop_offset(side) - self.get_crop_offset(self.resize) for side in (width, height)
        )
        return image.resize((width, height), resampling).crop(
            (left, top, left + self.resize, top + self.resize)
        )

    def get_resize_parameters(self) -> list[object]:
        """Return the values that a decoded and resized image depends on."""
        crop_parameters = [self.crop, self.round_margin] if self.resize_mode == "shorter" else []
        return [self.resize, self.interpolation, self.intensity_range, self.full_decoding, *crop_parameters]

    def to_dict(self) -> dict[str, Any]:
        """Serialize for `model.json`."""
        values = self.to_hashed_dict() | ({"full_decoding": True} if self.full_decoding else {})
        return values | ({} if self.intensity_range is None else {"intensity_range": self.intensity_range})

    def to_hashed_dict(self) -> dict[str, Any]:
        """Serialize for the hashes in `job.json`, without `full_decoding` or an unset `intensity_range`."""
        return {
            "views" if key == "scales" else key: value
            for key, value in asdict(self).items()
            if key in _ALWAYS_STORED_FIELDS
            or (key not in ("source", "full_decoding") and value not in (None, getattr(Preprocessing, key)))
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Preprocessing:
        """Deserialize the result of `to_dict`."""
        values = {**stored, "mean": tuple(stored["mean"]), "std": tuple(stored["std"])}
        scales = tuple((crop, size) for crop, size in values.pop("views", ()))
        values["intensity_range"] = tuple(stored["intensity_range"]) if "intensity_range" in stored else None
        return cls(**values, scales=scales, source="saved with the model")

    def __str__(self) -> str:
        resized = "both sides" if self.resize_mode == "squash" else "the shorter side"
        mean, std = (" ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        steps = f"{resized} to {self.resize} ({self.interpolation}), center crop {self.crop}"
        prefix = "grayscale, " if self.grey else ""
        if self.intensity_range:
            prefix += "intensity range {:g} to {:g}, ".format(*self.intensity_range)
        suffix = f"; {self.source}" if self.source else ""
        return f"{prefix}{steps}, mean {mean}, std {std}{suffix}"


def apply_random_crop(pixels: Tensor, height: int, width: int, flip: bool) -> Tensor:
    """Randomly crop and flip each image of N x H x W x C `pixels`, in one gather."""
    count = len(pixels)
    rows = torch.randint(pixels.shape[1] - height + 1, (count, 1)) + torch.arange(height)
    columns = torch.randint(pixels.shape[2] - width + 1, (count, 1)) + torch.arange(width)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    rows, columns = (indices.to(pixels.device, non_blocking=True) for indices in (rows, columns))
    return pixels[
        torch.arange(count, device=pixels.device)[:, None, None], rows[:, :, None], columns[:, None, :]
    ]


def apply_zoomed_crop(images: Tensor, zoomed_size: Sequence[int], flip: bool) -> Tensor:
    """Upsample N x C x H x W `images` to `zoomed_size`, then randomly crop them to H x W."""
    zoomed = functional.interpolate(images, size=list(zoomed_size), mode="bilinear")
    return apply_random_crop(zoomed.permute(0, 2, 3, 1), images.shape[2], images.shape[3], flip).permute(
        0, 3, 1, 2
    )
