"""`cowa export`: write a model as ONNX, or as weights in its original format."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import Timeout

from cowa_plugin.commands.gc_tuning import reduce_gc_frequency
from cowa_plugin.commands.options import ModelOptions
from cowa_plugin.errors import CowaError, escape_control_characters
from cowa_plugin.export.checkpoints import write_directory, write_state_dict
from cowa_plugin.export.onnx import write_onnx
from cowa_plugin.export.weights import check_logits, create_example_batch
from cowa_plugin.files import create_lock
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.importers.dispatch import describe_import
from cowa_plugin.records.command_result import CommandResult
from cowa_plugin.scoring.unknowns import Detector

STATE_DICT_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar", ".safetensors")
VERIFICATION_BATCH_SIZE = 4


@dataclass(frozen=True, kw_only=True)
class ExportCommand(ModelOptions):
    out: Path
    overwrite: bool = False

    @reduce_gc_frequency()
    def __call__(self) -> CommandResult:
        is_file = self.out.suffix in (".onnx", *STATE_DICT_SUFFIXES)
        self._check_output_path(is_file)
        model, classes = self.load_classifier()
        output_path = self.out.resolve()
        with _use_temporary_directory(output_path) as temporary_directory:
            temporary_path = Path(temporary_directory, f"export{self.out.suffix}" if is_file else "export")
            max_error = _export_model(model, classes, temporary_path)
            self._check_output_path(is_file)
            if is_file or not output_path.exists():
                temporary_path.replace(output_path)
            else:  # Keep the other files in the directory.
                for file in list(temporary_path.iterdir()):
                    file.replace(output_path / file.name)
        lines = describe_import(model)
        if type(model.detector) is not Detector and self.out.suffix != ".onnx":
            lines.append(f"these weights never predict unknown; {self.out.with_suffix('.onnx').name} would")
        lines.append(
            f"{self.out}: {len(classes)} classes; maximum logit error after reloading: {max_error:.1e}"
        )
        data = {"out": self.out, "classes": classes, "max_logit_error": max_error}
        return CommandResult("\n".join(map(escape_control_characters, lines)), data)

    def _check_output_path(self, is_file: bool) -> None:
        if not self.out.exists():
            return
        if self.out.is_dir() == is_file:
            raise CowaError(f"{self.out} is a {'directory' if is_file else 'file'}; choose another --out")
        if not self.overwrite and (is_file or any(self.out.iterdir())):
            raise CowaError(f"{self.out} exists; choose another --out, or add --overwrite")


@contextmanager
def _use_temporary_directory(output_path: Path) -> Iterator[Path]:
    """Yield an empty directory beside `output_path`. Its name is fixed, so a retry removes a stale one."""
    directory = output_path.with_name(f".partial.{output_path.name}")
    try:
        lock = create_lock(directory, wait=False).acquire()
    except Timeout:
        raise CowaError(f"another export is writing {output_path}; choose another --out") from None
    try:
        with lock:
            shutil.rmtree(directory / "files", ignore_errors=True)
            (directory / "files").mkdir()
            yield directory / "files"
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@torch.no_grad()
def _export_model(model: Classifier, classes: Sequence[str], path: Path) -> float:
    """Write `model` to `path`, and return the maximum absolute logit error of the reloaded export."""
    if path.suffix == ".onnx":
        return write_onnx(model, classes, path)
    writer = write_state_dict if path.suffix else write_directory
    exported_model = writer(model, classes, path)
    batch = create_example_batch(model, VERIFICATION_BATCH_SIZE)
    return check_logits(exported_model(batch), model(batch))
