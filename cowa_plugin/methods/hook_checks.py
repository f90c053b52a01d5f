"""Validate the hooks of a third-party method, so that a mistake raises an error that names the hook."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cache, wraps
from typing import Any, get_args

import torch
from torch import Tensor
from torch.optim import Optimizer

from cowa_plugin.errors import CowaError
from cowa_plugin.methods.base import Method
from cowa_plugin.methods.side_information import SideInformationType
from cowa_plugin.methods.source_data import SourceDataMethod
from cowa_plugin.methods.source_free import SourceFreeMethod
from cowa_plugin.models.classifier import Classifier, Prediction
from cowa_plugin.models.copying import copy_module
from cowa_plugin.seeding import use_seed
from cowa_plugin.settings import SETTINGS


class HookError(CowaError):
    """A hook returned a value that violates its contract."""


def _is_labels_and_weights(value: Any, method: Method, features: Tensor, *_: object) -> bool:
    match value:
        case Tensor() as labels, Tensor() as weights:
            has_shapes = labels.shape == (len(features),) and weights.shape in (labels.shape, ())
            return has_shapes and labels.dtype in (torch.int64, torch.int32) and weights.is_floating_point()
    return False


def _is_sequence_of(value: Any, item_type: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, item_type) for item in value)


# For each hook: the expected return value, and a predicate on that value and the hook's arguments.
_CONTRACTS: dict[str, tuple[str, Callable[..., bool]]] = {
    "prepare": ("the Prediction from super().prepare()", lambda value, *_: isinstance(value, Prediction)),
    "predict": ("a Prediction", lambda value, *_: isinstance(value, Prediction)),
    "relabel": ("N integer labels and N float weights", _is_labels_and_weights),
    "features_to_cluster": ("an N x D tensor", lambda value, *_: isinstance(value, Tensor)),
    "labelling_steps": ("a list of functions", lambda value, *_: isinstance(value, Iterable)),
    "make_optimizers": ("a list of optimizers", lambda value, *_: _is_sequence_of(value, Optimizer)),
    "make_model": ("a Classifier", lambda value, *_: isinstance(value, Classifier)),
    "transfer_loss": ("a scalar tensor", lambda value, *_: isinstance(value, Tensor) and value.ndim == 0),
    "step": ("the total loss", lambda value, *_: isinstance(value, Tensor | float | int)),
    "losses": (
        "an iterator of losses (use yield, not return)",
        lambda value, *_: isinstance(value, Iterable) and not isinstance(value, Tensor),
    ),
}
_HOOK_NAMES = (*_CONTRACTS, "start_epoch", "make_parts", "images_trained")


def _is_third_party(definition: object) -> bool:
    return not getattr(definition, "__module__", "").startswith("cowa_plugin.")


@cache
def validate_method_class(method: type[Method]) -> None:
    """Check the class attributes and hook signatures, and wrap each overridden hook to check its result."""
    if not _is_third_party(method):
        return
    base = SourceFreeMethod if issubclass(method, SourceFreeMethod) else SourceDataMethod
    _validate_attributes(method, base)
    for name in _HOOK_NAMES:
        hook, default_hook = (inspect.getattr_static(owner, name, None) for owner in (method, base))
        # A hook that changes between an instance, class and static method has another valid signature.
        if hook and type(hook) is type(default_hook) and _is_third_party(hook):
            _validate_signature(method, base, name)
            if name in _CONTRACTS:
                wrapper = _wrap_hook(hook, f"{method.__name__}.{name}", name)
                setattr(method, name, staticmethod(wrapper) if isinstance(hook, staticmethod) else wrapper)
    training_hooks = ("losses", "step") if base is SourceFreeMethod else ("transfer_loss", "losses", "step")
    if method.Config().epochs and all(
        getattr(method, name) is getattr(base, name) for name in training_hooks
    ):
        raise CowaError(f"{method.__name__} must define one of the hooks {', '.join(training_hooks)}")


def _validate_attributes(method: type[Method], base: type[Method]) -> None:
    config = method.Config
    if not (isinstance(config, type) and issubclass(config, base.Config)):
        raise CowaError(
            f"{method.__name__}.Config must extend {base.Config.__module__}.Config, got {config!r}"
        )
    if inspect.get_annotations(config) and "__dataclass_fields__" not in vars(config):
        raise CowaError(f"{method.__name__}.Config needs the decorator @dataclass(frozen=True)")
    for name, choices in (("settings", list(SETTINGS)), ("takes", get_args(SideInformationType))):
        values = getattr(method, name, ())
        if not (isinstance(values, Iterable) and set(values) <= set(choices)):
            raise CowaError(
                f"{method.__name__}.{name} must be a tuple of values from {tuple(choices)}, got {values!r}"
            )


def _validate_signature(method: type[Method], base: type[Method], name: str) -> None:
    parameters = list(inspect.signature(getattr(base, name)).parameters)
    try:
        inspect.signature(getattr(method, name)).bind(*parameters)
    except TypeError as error:
        raise CowaError(
            f"{method.__name__}.{name} must accept the arguments ({', '.join(parameters)}): {error}"
        ) from None


def _wrap_hook(hook: Callable[..., Any], qualified_name: str, name: str) -> Callable[..., Any]:
    expected, is_valid = _CONTRACTS[name]

    @wraps(hook)
    def call_hook(*arguments: Any, **options: Any) -> Any:
        value = hook(*arguments, **options)
        if not is_valid(value, *arguments, *options.values()):
            raise HookError(f"{qualified_name} must return {expected}, got {_describe_value(value)}")
        if name == "losses" and not _is_third_party(type(arguments[0]).step):
            return _validate_losses(value, qualified_name)
        return value

    return call_hook


def _validate_losses(losses: Iterable[Any], qualified_name: str) -> Iterator[Tensor]:
    for loss in losses:
        if not (isinstance(loss, Tensor) and loss.ndim == 0):
            raise HookError(f"{qualified_name} must yield scalar tensors, got {_describe_value(loss)}")
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise HookError(f"{qualified_name} must yield tensors that require a gradient, got a constant")
        yield loss


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of {value.dtype} with shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_describe_value, value[:3]))})"
    return "None" if value is None else type(value).__name__


def validate_predict_hook(method: Method) -> None:
    """Call a third-party `predict` on a copy of `method`, so that a wrong result fails before training."""
    if _is_third_party(type(method).predict):
        try:
            with use_seed("predict hook"):
                inputs = method.inputs
                shared = (inputs, getattr(method, "source", None), getattr(method, "hints", None))
                trial = copy_module(method, {id(value): value for value in shared})
                trial.eval().predict(inputs.select_samples(torch.arange(len(inputs))[:2]))
        except HookError:
            raise
        except Exception:  # A valid `predict` may need state that only training creates.
            return
