"""Resolve a model's preprocessing from its library's defaults, its files and the user's options.

Each source sets some of `crop`, `resize` or `crop_pct` (`crop / resize`), `resize_mode`, `interpolation`,
`mean` and `std`. Later sources override earlier ones.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from cowa_plugin.data.views import INTERPOLATIONS, RESIZE_MODES, Preprocessing
from cowa_plugin.errors import CowaError

# The keys under which training scripts and libraries store each value.
STORED_KEYS = {
    "crop": (
        *("val_crop_size", "input_size", "img_size", "image_size", "crop_size"),
        *("input_shape", "model_input_shape"),
    ),
    "resize": ("val_resize_size", "resize_size", "resize"),
    "crop_pct": ("crop_pct",),
    "resize_mode": ("crop_mode", "resize_mode"),
    "interpolation": ("interpolation",),
    "mean": ("mean", "norm_mean", "image_mean", "img_mean", "pixel_mean"),
    "std": ("std", "norm_std", "image_std", "img_std", "pixel_std"),
}
_OPTION_NAMES = {"crop": "input_size", "crop_pct": "resize"}
_RESIZE_MODE_ALIASES = {"center": "shorter", "short": "shorter", "shortest": "shorter"}
_DISPLAY_NAMES = {"crop": "size", "crop_pct": "resize", "resize_mode": "resize mode"}
_DEFAULT_VALUES = {
    "crop": 224,
    "crop_pct": Fraction(7, 8),
    "resize_mode": "squash",
    "interpolation": "bilinear",
    "mean": Preprocessing.mean,
    "std": Preprocessing.std,
}


class PreprocessingOverrides(NamedTuple):
    values: Mapping[str, Any]
    source: str
    """Shown to the user, such as "from the checkpoint" or "assumed, as in SHOT"."""


@dataclass(frozen=True, repr=False)
class UnusableValue:
    """A stored value that may be preprocessing, but is ambiguous. Only an option can replace it."""

    description: str

    def __repr__(self) -> str:
        return self.description


def get_library_defaults(library: str, **values: Any) -> PreprocessingOverrides:
    """Return `values`, completed with ImageNet normalization and a 224 crop of a 256 x 256 image."""
    return PreprocessingOverrides(_DEFAULT_VALUES | values, f"assumed, as in {library}")


def to_overrides(preprocessing: Preprocessing, library: str, **values: Any) -> PreprocessingOverrides:
    """Return `values`, completed with the fields of `preprocessing`."""
    fields = {
        name: getattr(preprocessing, name)
        for name in ("crop", "mean", "std", "resize_mode", "interpolation", "round_margin")
    }
    fields["crop_pct"] = Fraction(preprocessing.crop, preprocessing.resize)
    return get_library_defaults(library, **fields | values)


def parse_preprocessing(
    metadata: Mapping[str, Any], source: str, overridden: Collection[str] = ()
) -> PreprocessingOverrides:
    """Extract the preprocessing from a data configuration or from training arguments.

    A value that is invalid, or that contradicts another, is an error unless its field is `overridden`.
    """
    values = {}
    for field, keys in STORED_KEYS.items():
        stored = {key: metadata[key] for key in keys if metadata.get(key) not in (None, "", "random", False)}
        # torchvision's training script stores its test sizes under `val_`.
        stored = {key: value for key, value in stored.items() if key.startswith("val_")} or stored
        parsed_values = {_parse_value(field, value) for value in stored.values()}
        option = _OPTION_NAMES.get(field, field)
        if len(parsed_values) == 1 and None not in parsed_values:
            values[field] = parsed_values.pop()
        elif stored and field not in overridden and option not in overridden:
            entries = " and ".join(f"{key}={str(value)[:200]}" for key, value in stored.items())
            raise CowaError(
                f"cannot use {entries} ({source}) as preprocessing: it is ambiguous or not supported; "
                f"set `{option}` to the value that the model was trained with"
            )
    if intensity_range := metadata.get("intensity_range"):
        values["intensity_range"] = tuple(intensity_range)
    return PreprocessingOverrides(values, source)


def _parse_value(field: str, value: Any) -> Any:
    """Return `value` in the form of the field `field`, or `None` if it is not valid."""
    match field, value:
        case "crop" | "resize", int() if value > 1:
            return value
        case "crop" | "resize", [int(height), int(width)] | [1 | 3, int(height), int(width)]:
            return height if height == width else None
        case "crop_pct", int() | float() if 0 < value <= 1:
            return value
        case "resize_mode", str() if (resize_mode := _RESIZE_MODE_ALIASES.get(value, value)) in RESIZE_MODES:
            return resize_mode
        case "interpolation", str() if value.lower() in INTERPOLATIONS:
            return value.lower()
        case "mean" | "std", [_] | [_, _, _]:
            # Larger values apply to pixels in 0..255, possibly in BGR order.
            is_valid = all(isinstance(number, int | float) and abs(number) <= 1 for number in value)
            return tuple(value) if is_valid else None
    return None


def resolve_preprocessing(
    overrides: Sequence[PreprocessingOverrides], is_grayscale: bool = False
) -> Preprocessing:
    """Apply `overrides` in order; the first must be complete. Setting only `crop` preserves `crop_pct`."""
    values: dict[str, Any] = {"round_margin": True, "full_decoding": True}
    sources: dict[str, str] = {}
    try:
        for new_values, source in overrides:
            values |= new_values
            if (resize := values.pop("resize", None)) is not None:
                values["crop_pct"] = Fraction(values["crop"], resize)
            sources |= {
                _DISPLAY_NAMES.get(name, name): source for name in new_values if name != "round_margin"
            }
        resize = math.floor(values["crop"] / values.pop("crop_pct"))
        for name in ("mean", "std"):
            channel_values = tuple(map(float, values[name]))
            if is_grayscale or len(channel_values) == 1:
                channel_values = (sum(channel_values) / len(channel_values),) * 3
            values[name] = channel_values
    except (ArithmeticError, TypeError, ValueError) as error:
        raise CowaError(f"the preprocessing {values} is not valid: {error}") from None
    # In a square image, rounding shifts the crop only if the margin is 1.5, 3.5, 5.5 and so on.
    values["round_margin"] &= values["resize_mode"] != "squash" or (resize - values["crop"]) % 4 == 3
    return Preprocessing(resize, **values, grey=is_grayscale, source=_format_sources(sources))


def _format_sources(sources: Mapping[str, str]) -> str:
    """Return text such as "size, mean from the checkpoint; resize, interpolation assumed, as in SHOT"."""
    groups = {source: [name for name in sources if sources[name] == source] for source in sources.values()}
    if len(groups) == 1:
        return next(iter(groups))
    return "; ".join(f"{', '.join(names)} {source}" for source, names in groups.items())
