"""Hashes of modules and training inputs. They are stored in `job.json`, and must not change."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cowa_plugin.data.samples import TorchDatasetSource
from cowa_plugin.data.subset import Target
from cowa_plugin.fingerprints import compute_hash
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.seeding import use_seed


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def compute_weights_fingerprint(module: nn.Module) -> str:
    return compute_hash(repr(module), hash_tensors(module.state_dict().values()))


def compute_backbone_fingerprint(backbone: Backbone) -> str:
    """Return a hash of the layers, weights and preprocessing of `backbone`."""
    return compute_hash(compute_weights_fingerprint(backbone), backbone.preprocessing.to_hashed_dict())


def compute_fit_fingerprint(model: nn.Module, target: Target | TorchDatasetSource, *values: object) -> str:
    """Return a hash of the weights of `model`, the content of `target`, and the `repr` of `values`."""
    weights_hash = hash_tensors(value for value in model.state_dict().values() if isinstance(value, Tensor))
    if isinstance(target, Target):
        return compute_hash(weights_hash, target.domain.fingerprint, target.indices.tolist(), repr(values))
    with use_seed("fingerprint"):  # The dataset's transform may be random.
        return compute_hash(weights_hash, hash_tensors(target.iter_test_batches()), repr(values))
