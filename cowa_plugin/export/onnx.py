"""Export a model to ONNX, with its predicted labels, class names and preprocessing."""

import contextlib
import inspect
import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cowa_plugin.errors import CowaError, summarize_exception
from cowa_plugin.export.checkpoints import build_metadata
from cowa_plugin.export.weights import check_logits, create_example_batch
from cowa_plugin.models.classifier import Classifier

OPSET_VERSION = 18  # The first with antialiasing in Resize, which multi-scale backbones use.
CHECKED_BATCH_SIZES = (1, 7)
MAX_FILE_BYTES = 2**31


class OnnxWrapper(nn.Module):
    """Maps a batch to N x K logits and N labels, with -1 for an unknown."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features, logits = self.model.outputs(inputs)
        return logits, self.model.decide(features, logits)


def _import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # By default, ONNX Runtime sends usage data to Microsoft.
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise CowaError("an ONNX export needs more packages: pip install 'cowa_plugin[onnx]'") from None
    onnxruntime.disable_telemetry_events()
    return onnxruntime


@contextlib.contextmanager
def _suppress_output() -> Iterator[None]:
    """Suppress the exporter's internal log records, warnings and standard error output."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)


@contextlib.contextmanager
def _use_symbolic_len(model: nn.Module) -> Iterator[None]:
    """Make `len(tensor)` return `tensor.shape[0]` in the Python modules that define the layers of `model`.

    The built-in `len` returns an `int`, so `x.view(len(x), -1)` in a user's model would export with a
    constant batch size. No `Tensor` hook can prevent that conversion.
    """

    def get_length(value: Any) -> int:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            namespace = inspect.unwrap(type(layer).forward).__globals__
            if "len" not in namespace:
                namespace["len"] = get_length
                stack.callback(namespace.pop, "len")
        yield


@torch.no_grad()
def write_onnx(model: Classifier, classes: Sequence[str], path: Path) -> float:
    """Write `model` to `path`, and return the maximum absolute error of ONNX Runtime's logits."""
    onnxruntime = _import_onnxruntime()
    if sum(tensor.nbytes for tensor in model.state_dict().values()) >= MAX_FILE_BYTES:
        raise CowaError("the model's weights exceed the ONNX file size limit of 2 GiB")
    example = create_example_batch(model, 2)
    model(example)  # Fills caches that layers create lazily, which tracing would fill with fake tensors.
    try:
        with _suppress_output(), _use_symbolic_len(model):
            program = torch.onnx.export(
                OnnxWrapper(model).eval(),
                (example,),
                input_names=["input"],
                output_names=["logits", "label"],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise CowaError(
            f"torch cannot export this model to ONNX: {summarize_exception(error.__cause__ or error)}"
        ) from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They contain stack traces with local paths.
    program.model.metadata_props.update(build_metadata(model, classes))
    # `program.save` moves more than 1.5 GiB of weights to a second file, even with `external_data=False`.
    path.write_bytes(program.model_proto.SerializeToString())
    batches = [create_example_batch(model, batch_size) for batch_size in CHECKED_BATCH_SIZES]
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        results = [session.run(None, {"input": batch.numpy()}) for batch in batches]
    except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
        raise CowaError(
            f"ONNX Runtime cannot run the export, so it was discarded: {summarize_exception(error)}"
        ) from error
    return max(_check_outputs(model, *map(torch.from_numpy, result)) for result in results)


def _check_outputs(model: Classifier, logits: Tensor, labels: Tensor) -> float:
    features, expected_logits = model.outputs(create_example_batch(model, len(logits)))
    max_absolute_error = check_logits(logits, expected_logits)
    if not torch.equal(labels, model.decide(features, logits)):
        raise CowaError("the export's labels differ from the model's, so it was discarded")
    return max_absolute_error
