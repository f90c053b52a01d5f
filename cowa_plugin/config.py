"""Frozen dataclasses of hyperparameters: validation, and overrides from `KEY=VALUE` text."""

import ast
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from cowa_plugin.errors import CowaError, create_choice_error

Recipe = Mapping[str, Mapping[str, object]]
"""Hyperparameters that replace the defaults, keyed by method name, or by `source` for the source model."""

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", NoneType: "none"}


def create_bounded_field(default: Any, *, minimum: float = 0, maximum: float = math.inf) -> Any:
    """Return a numeric dataclass field that is limited to [`minimum`, `maximum`]."""
    return field(default=default, metadata={"bounds": (minimum, maximum)})


@dataclass(frozen=True)
class ValidatedConfig:
    """Rejects numbers that are out of bounds or not finite, and strings outside their `Literal`."""

    def __post_init__(self) -> None:
        for name, field_type in get_type_hints(type(self)).items():
            value = getattr(self, name)
            if get_origin(field_type) is Literal and value not in get_args(field_type):
                raise create_choice_error(name, str(value), get_args(field_type))
            if value is not None and set(_split_union(field_type)) <= {int, float, NoneType}:
                low, high = self._get_bounds(name)
                if not (math.isfinite(value) and low <= value <= high):
                    constraint = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                    raise CowaError(f"{name} must be a number {constraint}, not {value}")

    def _get_bounds(self, name: str) -> tuple[float, float]:
        """Search the base classes too, so that overriding a field's default keeps its bounds."""
        for base_class in type(self).__mro__:
            definition = getattr(base_class, "__dataclass_fields__", {}).get(name)
            if definition and "bounds" in definition.metadata:
                return definition.metadata["bounds"]
        return 0, math.inf


def get_field_names(config: ValidatedConfig | type[ValidatedConfig]) -> list[str]:
    return [definition.name for definition in fields(config)]


def apply_overrides[C: ValidatedConfig](config: C, overrides: Mapping[str, object]) -> C:
    """Return `config` with `overrides`, converted to the fields' types. Unknown keys are ignored."""
    field_types = get_type_hints(type(config))
    keys = [key for key in get_field_names(config) if key in overrides]
    return replace(config, **{key: _convert_value(key, field_types[key], overrides[key]) for key in keys})


def parse_grid_values(config: ValidatedConfig, key: str, value: object) -> list[object]:
    """Return the items of a `value` such as `[a, b]` for the field `key`, or else `[value]`.

    For a field of list type, `[1, 2]` is one value and `[[1, 2], [3]]` is two.
    """
    allowed_types = _split_union(get_type_hints(type(config))[key])
    text = str(value)
    if not text.startswith("["):
        return [value]
    # Python's parser handles quotes and nesting, and rejects the `01` of a decimal comma, as in `[0,01]`.
    try:
        expression = ast.parse(text, mode="eval").body
    except SyntaxError, ValueError:
        expression = None
    items = expression.elts if isinstance(expression, ast.List) else []
    is_list_field = any((get_origin(allowed) or allowed) in (tuple, list) for allowed in allowed_types)
    if is_list_field and not any(isinstance(item, ast.List | ast.Tuple) for item in items):
        return [value]
    if not items and str in allowed_types:
        return [value]
    if not items:
        raise CowaError(f"{key}={text} is not a valid list; write it as [0.1, 0.01], with decimal points")
    return [
        item.value if isinstance(item, ast.Constant) else ast.get_source_segment(text, item) for item in items
    ]


def _split_union(field_type: Any) -> tuple[Any, ...]:
    return get_args(field_type) if get_origin(field_type) is Union else (field_type,)


def _convert_value(key: str, field_type: Any, value: object) -> Any:
    allowed_types = _split_union(field_type)
    text = str(value)
    if NoneType in allowed_types and text.lower() == "none":
        return None
    for allowed in allowed_types:
        with suppress(KeyError, SyntaxError, TypeError, ValueError):
            if allowed is bool:
                return {"true": True, "false": False}[text.lower()]
            if allowed in (int, float):
                return allowed(text)
            if (container := get_origin(allowed) or allowed) in (tuple, list):
                return container(ast.literal_eval(f"[{text.strip('()[]')}]"))
            if allowed is not NoneType:
                return value
    expected = " or ".join(_TYPE_DESCRIPTIONS.get(allowed, "a list") for allowed in allowed_types)
    message = f"{key} must be {expected}, not {value!r}"
    if "," in text:
        message += "; use a decimal point in a number and brackets around a grid, as in [0.1,0.01]"
    raise CowaError(message)
