"""Describe a bottleneck or head as a list of layer types, and rebuild it with sizes from its weights."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.parametrize import is_parametrized

from cowa_plugin.errors import create_choice_error
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.origin import attach_versions, get_module_versions

Weights = Mapping[str, Tensor]

MAGNITUDE_KEY = "parametrizations.weight.original0"
DIRECTION_KEY = "parametrizations.weight.original1"
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
    "leaky_relu": nn.LeakyReLU,
    "tanh": nn.Tanh,
}
_STATELESS_LAYERS = ACTIVATIONS | {"dropout": nn.Dropout}
_NORM_LAYERS: dict[str, type[nn.Module]] = {"batch_norm": nn.BatchNorm1d, "layer_norm": nn.LayerNorm}
_TYPE_NAMES = {cls: name for name, cls in (_STATELESS_LAYERS | _NORM_LAYERS | {"linear": nn.Linear}).items()}


def list_layer_types(module: nn.Module) -> list[str]:
    layers = module if isinstance(module, nn.Sequential) else [module]
    return ["normed_linear" if is_parametrized(layer) else _TYPE_NAMES[type(layer)] for layer in layers]


def build_classifier(
    backbone: Backbone, bottleneck_types: Sequence[str], head_types: Sequence[str], weights: Weights
) -> Classifier:
    """Build a classifier with the shapes of `weights`, a `Classifier` state dict, without loading it."""

    def build_sequential(name: str, layer_types: Sequence[str]) -> nn.Sequential:
        return nn.Sequential(
            *(
                _build_layer(layer_type, weights, f"{name}.{index}.")
                for index, layer_type in enumerate(layer_types)
            )
        )

    if len(head_types) == 1:
        head = _build_layer(head_types[0], weights, "head.")
    else:
        head = build_sequential("head", head_types)
    output_dims = [layer.out_features for layer in head.modules() if isinstance(layer, nn.Linear)]
    return Classifier(backbone, build_sequential("bottleneck", bottleneck_types), head, output_dims[-1])


def _build_layer(layer_type: str, weights: Weights, prefix: str) -> nn.Module:
    if layer_type == "linear":
        output_dim, input_dim = weights[prefix + "weight"].shape
        return nn.Linear(input_dim, output_dim, bias=prefix + "bias" in weights)
    if layer_type == "normed_linear":
        output_dim, input_dim = weights[prefix + DIRECTION_KEY].shape
        return weight_norm(nn.Linear(input_dim, output_dim))
    if layer_type in _NORM_LAYERS:
        return _NORM_LAYERS[layer_type](len(weights[prefix + "weight"]))
    if layer_type in _STATELESS_LAYERS:
        return _STATELESS_LAYERS[layer_type]()
    raise create_choice_error("layer", layer_type, [*_TYPE_NAMES.values(), "normed_linear"])


def create_identity_layer(feature_dim: int, bias: bool = True) -> nn.Linear:
    """Return a Linear layer initialized to the identity, to train when all other layers are frozen."""
    layer = nn.Linear(feature_dim, feature_dim, bias)
    nn.init.eye_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def ensure_trainable_layer(model: Classifier) -> Classifier:
    """Append an identity layer to the bottleneck of `model` if nothing before its head is trainable."""
    parameters = [*model.backbone.parameters(), *model.bottleneck.parameters()]
    if not any(parameter.requires_grad for parameter in parameters):
        dims = [layer.out_features for layer in model.bottleneck.modules() if isinstance(layer, nn.Linear)]
        feature_dim = dims[-1] if dims else model.backbone.out_features
        # An export folds the new layer into the next one, so it has a bias only if that layer does.
        next_layer = next(layer for layer in model.head.modules() if isinstance(layer, nn.Linear))
        identity = create_identity_layer(feature_dim, next_layer.bias is not None)
        model.bottleneck = nn.Sequential(*model.bottleneck.children(), identity.to(next_layer.weight.device))
    return model


def load_weights(model: nn.Module, weights: Weights) -> None:
    """Load `weights` strictly, adding the module versions that a dict lacks and MNASNet requires."""
    # A BatchNorm without a version does not require `num_batches_tracked`.
    versions = get_module_versions(model)
    versions = {name: version for name, version in versions.items() if f"{name}.running_mean" not in weights}
    model.load_state_dict(attach_versions(weights, versions))
