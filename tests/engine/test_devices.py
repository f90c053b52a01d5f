"""Tests of every method on a simulated accelerator, and of device selection."""

import contextlib

import pytest
import torch
from second_device import DEVICE, SimulatedDeviceMode, TensorLiteralMode
from support import METHOD_SETTINGS, make_clusters, make_linear_head, prepare_run
from torch.optim import optimizer

from cowa_plugin import Adapter, adapter
from cowa_plugin.bench import planner
from cowa_plugin.bench.run import Run
from cowa_plugin.data.samples import TorchDatasetSource
from cowa_plugin.engine import device
from cowa_plugin.engine.checkpoint import Checkpoint
from cowa_plugin.errors import CowaError
from cowa_plugin.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")


@pytest.fixture
def simulation(monkeypatch):
    """Redirect every requested device to the simulated device."""
    for module in (adapter, planner):
        monkeypatch.setattr(module, "choose_device", lambda name: DEVICE)
    # PyTorch supports neither autocast, fused optimizers nor saving tensor values on `meta`.
    monkeypatch.setattr(device, "has_bfloat16", lambda device: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(optimizer, "_get_fused_kernels_supported_devices", lambda: ["cpu", "meta"])
    monkeypatch.setattr(Checkpoint, "_save_state", lambda *_: None)
    with SimulatedDeviceMode() as device_mode, TensorLiteralMode():
        yield device_mode


def test_simulated_device_computes_and_enforces_cuda_restrictions(simulation):
    values = torch.tensor([1.0, 2.0], device=DEVICE)
    values[1:].mul_(2)
    simulation.sync_operations.clear()
    assert values.sum().item() == 5
    assert len(simulation.sync_operations) == 1
    with pytest.raises(RuntimeError, match="two devices"):
        values + torch.ones(2)
    with pytest.raises(TypeError):
        values.numpy()


@pytest.mark.parametrize(
    ("method_name", "setting", "preset"),
    [
        *((*case, "paper") for case in METHOD_SETTINGS),
        ("cowa", "pda", "fast"),
        ("adacontrast", "uda", "frozen"),
    ],
)
def test_run_stays_on_device_without_synchronizing_in_steps(
    dataset_root, tmp_path, monkeypatch, request, method_name, setting, preset
):
    cpu_planner, spec, run_inputs = prepare_run(
        dataset_root, tmp_path / "cpu", method_name, setting, preset=preset
    )
    expected = Run(cpu_planner.context, spec, *run_inputs).get_or_compute_result()

    simulation = request.getfixturevalue("simulation")
    original_step = METHODS[method_name].step
    sync_operations = []

    def record_step(method, indices):
        simulation.sync_operations.clear()
        loss = original_step(method, indices)
        if method.global_step > 0:
            sync_operations.extend(simulation.sync_operations)
        return loss

    monkeypatch.setattr(METHODS[method_name], "step", record_step)
    device_planner, spec, run_inputs = prepare_run(
        dataset_root, tmp_path / "away", method_name, setting, preset=preset
    )
    result = Run(device_planner.context, spec, *run_inputs).get_or_compute_result()
    assert result.accuracy == pytest.approx(expected.accuracy, abs=10)
    assert not sync_operations


@pytest.mark.parametrize(
    "convert_data", [torch.clone, torch.Tensor.numpy, list, lambda data: data.to(DEVICE)]
)
def test_user_samples_are_copied_to_device_without_synchronizing(simulation, convert_data):
    data = torch.randn(6, 8)
    samples = TorchDatasetSource.from_dataset(convert_data(data), DEVICE)
    simulation.sync_operations.clear()
    view = samples.train_view(torch.tensor([4, 1]))
    assert not simulation.sync_operations
    assert view.device == DEVICE
    assert torch.equal(view.cpu(), data[[4, 1]])


@pytest.mark.parametrize("setting", ["uda", "opda"])
def test_adapter_uses_user_labels_on_device_and_exports_to_cpu(simulation, setting):
    features, _, true_labels = make_clusters([60, 30, 20, 10], 4)
    fitted_adapter = Adapter(setting=setting, epochs=5).fit(make_linear_head(4, offset=4), features)
    query_indices = fitted_adapter.questions(20)
    fitted_adapter.fit(
        make_linear_head(4, offset=4),
        features,
        labels={index: int(true_labels[index]) for index in query_indices},
    )
    query_indices += fitted_adapter.questions(24)
    fitted_adapter.fit(
        make_linear_head(4, offset=4),
        features,
        labels={index: int(true_labels[index]) for index in query_indices},
    )
    assert fitted_adapter.verdict_["after"] > fitted_adapter.verdict_["before"]
    assert sum(map(len, fitted_adapter.unfamiliar_groups())) < 12
    assert (fitted_adapter.export()(features).argmax(1) == true_labels).float().mean() > 0.9


@pytest.fixture
def unusable_gpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a usable GPU")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    device._choose_default_device.cache_clear()
    yield
    device._choose_default_device.cache_clear()


def test_device_selection_falls_back_to_cpu_when_gpu_is_unusable(unusable_gpu, caplog):
    assert device.choose_device(None).type == "cpu"
    assert "the GPU cannot be used" in caplog.text
    with pytest.raises(CowaError, match="the GPU cannot be used"):
        device.choose_device("cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_device_context_preserves_caller_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    with device.use_device(torch.device("cuda")):
        assert torch.backends.cudnn.deterministic
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert not torch.backends.cudnn.deterministic
