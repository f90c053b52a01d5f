"""A method with its hyperparameters: the defaults, then a dataset's or preset's recipe, then the user's."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from typing import Any

from cowa_plugin import host
from cowa_plugin.config import Recipe, apply_overrides, get_field_names, parse_grid_values
from cowa_plugin.errors import CowaError, create_choice_error
from cowa_plugin.methods.base import Method
from cowa_plugin.methods.hook_checks import validate_method_class
from cowa_plugin.methods.registry import METHODS, SOURCE_ONLY
from cowa_plugin.methods.side_information import SideInformationType
from cowa_plugin.methods.source_data import SourceDataMethod
from cowa_plugin.methods.source_free import SourceFreeMethod
from cowa_plugin.methods.supervised import Supervised
from cowa_plugin.settings import SETTINGS

SOURCE = "source"
"""The name that addresses source model training in recipes and overrides, as in `source.lr`."""


@dataclass(frozen=True)
class MethodSpec:
    name: str
    method: type[Method]
    default_config: Any
    """The method's `Config` with the recipes applied."""
    overrides: Mapping[str, object] = field(default_factory=dict)
    """The values that the user set, including those equal to the default."""

    def __post_init__(self) -> None:
        field_names = get_field_names(self.default_config)
        if unknown_keys := self.overrides.keys() - field_names:
            raise create_choice_error(f"hyperparameter of {self.name}", min(unknown_keys), field_names)
        apply_overrides(self.default_config, self.overrides)  # Reject invalid values before training.

    @classmethod
    def from_recipes(cls, name: str, recipes: Sequence[Recipe]) -> MethodSpec:
        """Return the spec of the method `name`, or of `SOURCE`. Later `recipes` take precedence."""
        name = name if name == SOURCE else METHODS.resolve_name(name)
        method = _get_method_class(name)
        values: dict[str, object] = {}
        for recipe in recipes:
            values |= _get_recipe_values(recipe, method)
        return cls(name, method, apply_overrides(method.Config(), values))

    @property
    def config(self) -> Any:
        return apply_overrides(self.default_config, self.overrides)

    @property
    def changed_values(self) -> dict[str, object]:
        values = asdict(self.config)
        return {key: value for key, value in values.items() if value != getattr(self.default_config, key)}

    def with_overrides(self, overrides: Mapping[str, object]) -> MethodSpec:
        return replace(self, overrides={**self.overrides, **overrides})

    def expand_grid(self, overrides: Mapping[str, object]) -> list[MethodSpec]:
        """Return a spec for each unique combination of the list values in `overrides`."""
        axes = [parse_grid_values(self.default_config, key, value) for key, value in overrides.items()]
        specs = (self.with_overrides(dict(zip(overrides, values, strict=True))) for values in product(*axes))
        return list({repr(spec.config): spec for spec in specs}.values())

    def check_setting(self, setting: str, source_free: bool = False) -> None:
        """Raise an error unless the method supports `setting` and, if `source_free`, needs no source data."""
        if source_free and not issubclass(self.method, SourceFreeMethod):
            raise CowaError(f"{self.name} needs the source images; use cowa run for such methods")
        if setting not in SETTINGS:
            raise create_choice_error("setting", setting, SETTINGS)
        if setting not in self.method.settings:
            raise CowaError(
                f"{self.name} has no {setting} setting; it supports {', '.join(self.method.settings)}"
            )

    def supports_side_information(self, category: SideInformationType) -> bool:
        return category in getattr(self.method, "takes", ())

    def check_side_information(
        self, class_prior: object, labels: Sized | None, teachers: Sequence[str]
    ) -> None:
        check_side_information([self], class_prior, 0 if labels is None else len(labels), teachers)


def check_side_information(
    specs: Sequence[MethodSpec], class_prior: object, label_count: int, teachers: Sequence[str]
) -> None:
    """Raise an error for side information that all `specs` ignore, or if a required teacher is missing."""
    provided: dict[SideInformationType, bool] = {
        "class shares": class_prior is not None,
        "labels": label_count > 0,
        "guide": bool(teachers),
    }
    for category, is_provided in provided.items():
        if is_provided and not any(spec.supports_side_information(category) for spec in specs):
            prefix = f"{specs[0].name} takes no" if len(specs) == 1 else "no method in this run takes"
            raise CowaError(f"{prefix} {category}; use `method=cowa+`")
    for spec in specs:
        if getattr(spec.method, "needs_guide", False) and not teachers:
            raise CowaError(f"{spec.name} needs a teacher model, such as `guide=dino`")


def _get_method_class(name: str) -> type[Method]:
    if name == SOURCE:
        return Supervised
    method = METHODS[name]
    if not (isinstance(method, type) and issubclass(method, SourceFreeMethod | SourceDataMethod)):
        raise CowaError(f"the method {name} extends neither SourceFreeMethod nor SourceDataMethod")
    if method.needs_tllib:
        host.require_tllib(f"the method {name}")
    validate_method_class(method)  # type: ignore[arg-type]
    return method


def _get_recipe_values(recipe: Recipe, method: type[Method]) -> dict[str, object]:
    """Return the values for `method`. It inherits a base class's value unless it overrides that default."""
    values_by_class: dict[type, Mapping[str, object]] = {
        Supervised if name == SOURCE else METHODS[name]: values
        for name, values in recipe.items()
        if name == SOURCE or name in METHODS
    }
    return {
        key: value
        for parent in reversed(method.__mro__)
        for key, value in values_by_class.get(parent, {}).items()
        if getattr(parent.Config, key, None) == getattr(method.Config, key, None)  # type: ignore[attr-defined]
    }


def build_method_specs(
    names: Sequence[str], recipes: Sequence[Recipe], overrides: Sequence[str], epochs: int | None = None
) -> list[MethodSpec]:
    """Return one spec for each of `names`, with `epochs` and the `KEY=VALUE` `overrides` applied."""
    grids = build_method_grids(names, recipes, overrides, epochs)
    if any(len(grid) > 1 for grid in grids):
        raise CowaError(
            "a list in `set` is a grid, which only cowa run and cowa study accept; give one value"
        )
    return [spec for (spec,) in grids]


def build_method_grids(
    names: Sequence[str], recipes: Sequence[Recipe], overrides: Sequence[str], epochs: int | None = None
) -> list[list[MethodSpec]]:
    """Return, for each of `names`, a spec for each combination of the values in `overrides`."""
    specs = {spec.name: spec for spec in (MethodSpec.from_recipes(name, recipes) for name in names)}
    field_names = {name: get_field_names(spec.default_config) for name, spec in specs.items()}
    values = parse_overrides(overrides, epochs, field_names)
    return [spec.expand_grid(values[name]) for name, spec in specs.items()]


def parse_overrides(
    overrides: Sequence[str], epochs: int | None, field_names: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, object]]:
    """Return the user's values by method name. `field_names` lists each method's hyperparameters.

    `KEY=VALUE` applies to every adaptation method with that key. `NAME.KEY=VALUE` overrides it for one.
    """
    adaptation_methods = [name for name in field_names if name not in (SOURCE, SOURCE_ONLY)]
    # With no adaptation method, an unqualified key applies to the last name.
    default_methods = adaptation_methods or list(field_names)[-1:]
    values: dict[str, dict[str, object]] = {name: {} for name in field_names}
    for name in default_methods:
        if epochs is not None and "epochs" in field_names[name]:
            values[name]["epochs"] = epochs
    # Apply `NAME.KEY` overrides last, so that they take precedence.
    for override in sorted(overrides, key=lambda override: "." in override.partition("=")[0]):
        method_name, key, value = _split_override(override)
        if method_name and method_name not in field_names:
            raise CowaError(
                f"`set={override}`: {method_name!r} is not in this run, which has {', '.join(field_names)}"
            )
        candidates = [method_name] if method_name else default_methods
        matching_methods = [name for name in candidates if key in field_names[name]]
        if not matching_methods:
            valid_keys = [valid_key for name in candidates for valid_key in field_names[name]]
            raise create_choice_error("`set` key", key, valid_keys)
        for name in matching_methods:
            values[name][key] = value
    return values


def _split_override(override: str) -> tuple[str, str, str]:
    """Split `[NAME.]KEY=VALUE` into its three parts."""
    qualified_key, separator, value = override.partition("=")
    if not separator:
        message = f"`set` takes KEY=VALUE, not {override!r}"
        if override.endswith((",", "]")):
            message += "; put a list with spaces in quotes"
        raise CowaError(message)
    method_name, _, key = qualified_key.strip().rpartition(".")
    return method_name, key.replace("-", "_"), value.strip()
