"""Tests of every registered method, in every setting that it supports."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CLASSES,
    METHOD_SETTINGS,
    has_equal_weights,
    interrupt_training,
    make_batch_norm_model,
    make_clusters,
    prepare_run,
    train_method,
    write_domain,
)
from torch.optim.optimizer import register_optimizer_step_pre_hook

from cowa_plugin import Adapter, CowaError, adapt, load_model
from cowa_plugin.bench.run import Run
from cowa_plugin.data.subset import Subset
from cowa_plugin.engine.pipelines import ImagePipeline
from cowa_plugin.methods import METHODS, SOURCE_ONLY, SourceDataMethod, SourceFreeMethod
from cowa_plugin.methods.base import sample_shuffled_batches

# cowa+ detects no shift in the `night` domain, so it trains only when given a class prior. A balanced prior
# selects CoWA's training. An imbalanced one selects fixed-label mixup, and forces some labels to change.
TRAINING_CASES = [
    *(
        (name, setting, "imbalanced" if name == "cowa+" else None)
        for name, setting in METHOD_SETTINGS
        if name != SOURCE_ONLY
    ),
    ("cowa+", "uda", "balanced"),
]
SOURCE_FREE_CASES = [case for case in METHOD_SETTINGS if issubclass(METHODS[case[0]], SourceFreeMethod)]
BASELINE_CASES = [case for case in METHOD_SETTINGS if issubclass(METHODS[case[0]], SourceDataMethod)]
# For a model with 4 classes. The fifth cluster is an unknown class.
CLASS_SIZES = {"uda": [30] * 4, "pda": [30, 30, 30, 0], "oda": [30] * 5, "opda": [30, 30, 30, 0, 30]}


@pytest.fixture
def training_root(dataset_root, tmp_path, method_name):
    """Return the dataset root. cowa+ gets a larger target, since it skips training below 16 images."""
    if method_name != "cowa+":
        return dataset_root
    write_domain(tmp_path / "data/day", CLASSES, count=10)
    write_domain(tmp_path / "data/night", CLASSES, count=10, brightness=0.9)
    return tmp_path / "data"


def make_class_prior(prior_type, task):
    if prior_type is None:
        return None
    ratio = {"balanced": 1, "imbalanced": 3}[prior_type]
    return [ratio**index for index in range(len(task.classes))]


@pytest.mark.parametrize("frozen", [False, True], ids=["fine-tuned", "frozen"])
@pytest.mark.parametrize(("method_name", "setting"), METHOD_SETTINGS)
def test_run_reports_accuracy_of_saved_outputs(dataset_root, tmp_path, method_name, setting, frozen):
    planner, spec, run_inputs = prepare_run(
        dataset_root, tmp_path, method_name, setting, preset="frozen" if frozen else "paper"
    )
    result = Run(planner.context, spec, *run_inputs).get_or_compute_result()
    assert result.method == method_name
    assert result.frozen == frozen
    assert (result.hos is not None) == setting.startswith("o")
    outputs = np.load(tmp_path / "runs" / result.run / "outputs.npz")
    assert result.accuracy == pytest.approx(100 * (outputs["labels"] == outputs["truth"]).mean())
    true_classes = [outputs["classes"][label] if label >= 0 else None for label in outputs["truth"]]
    directory_names = [Path(path).parent.name for path in outputs["paths"]]
    assert true_classes == [
        directory if directory in outputs["classes"] else None for directory in directory_names
    ]
    # The baselines have run only 4 steps; test_baseline_reaches_minimum_accuracy_on_easy_task covers them.
    if not result.source_data:
        # The source model already meets this minimum, so it detects only negative transfer. The next two
        # tests require an improvement. GLC's fixed threshold assumes its default of 50 epochs.
        assert result.accuracy >= (50 if method_name == "glc" else 75)


@pytest.mark.parametrize(
    ("method_name", "setting"),
    [
        (name, setting)
        for name, setting in SOURCE_FREE_CASES
        if name != SOURCE_ONLY and not METHODS[name].needs_guide
    ],
)
def test_source_free_method_improves_accuracy_when_target_is_shifted(method_name, setting):
    features, _, true_labels = make_clusters(CLASS_SIZES[setting], 4)
    features[:, 0] += 1  # Shift every sample toward class 0.
    epochs = 15 if method_name == "cowa-jmds" else 5  # In pda, cowa-jmds has not converged after 5 epochs.
    adapter = Adapter(method_name, setting, device="cpu", epochs=epochs, batch_size=30)
    adapter.fit(make_batch_norm_model(4, offset=0), features)
    # Score only the known classes, so that unknown detection alone cannot raise the accuracy.
    is_known = true_labels < 4
    assert (adapter.before_.labels == true_labels)[is_known].float().mean() < 0.75
    assert (adapter.after_.labels == true_labels)[is_known].float().mean() > 0.9


def test_co_learn_improves_accuracy_when_target_is_shifted(tmp_path):
    """Co-learn requires a teacher, which takes images as input, so it cannot run on embeddings."""
    write_domain(tmp_path / "data/day", CLASSES, count=10)
    write_domain(tmp_path / "data/night", CLASSES, count=6, brightness=0.3)
    _, spec, (source_model, task, seed) = prepare_run(
        tmp_path / "data", tmp_path, "co-learn", "uda", ["batch_size=8"], preset="frozen", epochs=4
    )
    method = train_method(spec, source_model, task, seed)
    source_accuracy, adapted_accuracy = (
        (logits.argmax(1) == task.target.labels).float().mean()
        for logits in (method.source_logits, method.predict(method.inputs).logits)
    )
    assert adapted_accuracy > source_accuracy + 0.25


@pytest.mark.parametrize(("method_name", "setting", "prior_type"), TRAINING_CASES)
def test_trained_weights_depend_on_seed_and_not_on_target_labels(
    training_root, tmp_path, method_name, setting, prior_type
):
    # With weight_decay=0, only the loss can change the weights.
    _, spec, (source_model, task, seed) = prepare_run(
        training_root, tmp_path, method_name, setting, ["weight_decay=0"]
    )
    class_prior = make_class_prior(prior_type, task)
    trained = train_method(spec, source_model, task, seed, class_prior=class_prior)
    untrained = interrupt_training(0, spec, source_model, task, seed, class_prior=class_prior)
    parameter_lists = [list(method.model.parameters()) for method in (trained, untrained)]
    if method_name == "tent":  # Tent trains only the normalization layers.
        parameter_lists = [
            [weight for weight in weights if weight.ndim == 1][1:] for weights in parameter_lists
        ]
    assert not torch.equal(parameter_lists[0][0], parameter_lists[1][0])

    shuffled_target = Subset(task.target.domain, task.target.indices, task.target.labels.roll(5))
    assert not torch.equal(shuffled_target.labels, task.target.labels)
    torch.rand(3)  # The global RNG state must not affect the result either.
    shuffled_task = replace(task, target=shuffled_target, test=shuffled_target)
    assert has_equal_weights(
        trained, train_method(spec, source_model, shuffled_task, seed, class_prior=class_prior)
    )
    assert not has_equal_weights(
        trained, train_method(spec, source_model, task, seed + 1, class_prior=class_prior)
    )


@pytest.mark.parametrize(("method_name", "setting", "prior_type"), TRAINING_CASES)
def test_training_resumes_to_identical_weights(training_root, tmp_path, method_name, setting, prior_type):
    _, spec, run_inputs = prepare_run(training_root, tmp_path, method_name, setting, epochs=4)
    class_prior = make_class_prior(prior_type, run_inputs[1])
    checkpoint = tmp_path / "checkpoint"
    interrupted = interrupt_training(2, spec, *run_inputs, checkpoint=checkpoint, class_prior=class_prior)
    epochs = []

    def record_epoch(method):
        epochs.append(method.epoch)
        return {}

    resumed = train_method(spec, *run_inputs, checkpoint, record_epoch, class_prior=class_prior)
    assert epochs == [2, 3]
    assert not has_equal_weights(resumed.model, interrupted.model)
    assert has_equal_weights(resumed, train_method(spec, *run_inputs, class_prior=class_prior))


@pytest.mark.parametrize("image_count", [1, 3])
@pytest.mark.parametrize(("method_name", "setting"), SOURCE_FREE_CASES)
def test_weights_stay_finite_when_target_has_few_images_of_one_class(
    dataset_root, tmp_path, method_name, setting, image_count
):
    _, spec, (source_model, task, seed) = prepare_run(dataset_root, tmp_path, method_name, setting)
    method = train_method(spec, source_model, task.subsample_target("few", torch.arange(image_count)), seed)
    assert all(weight.isfinite().all() for weight in method.parameters())


@pytest.mark.parametrize(("method_name", "setting"), BASELINE_CASES)
def test_baseline_reaches_minimum_accuracy_on_easy_task(dataset_root, tmp_path, method_name, setting):
    lr_override = (
        "lr=0.003" if method_name == "pada" else "lr=0.01"
    )  # PADA is unstable at 5 times its default lr.
    planner, spec, run_inputs = prepare_run(
        dataset_root, tmp_path, method_name, setting, ["steps_per_epoch=60", lr_override]
    )
    result = Run(planner.context, spec, *run_inputs).get_or_compute_result()
    assert (result.os_known if setting == "oda" else result.accuracy) >= 75


@pytest.mark.parametrize(("method_name", "setting"), BASELINE_CASES)
def test_baseline_transfer_loss_changes_weights(dataset_root, tmp_path, method_name, setting):
    _, spec, run_inputs = prepare_run(dataset_root, tmp_path, method_name, setting)
    with_transfer, without_transfer = (
        train_method(variant, *run_inputs).model for variant in (spec, spec.with_overrides({"trade_off": 0}))
    )
    assert not all(map(torch.equal, with_transfer.parameters(), without_transfer.parameters(), strict=True))


def test_cdan_supports_randomized_multilinear_map(dataset_root, tmp_path):
    _, spec, run_inputs = prepare_run(dataset_root, tmp_path, "cdan", "uda", ["random_width=32"])
    assert train_method(spec, *run_inputs).state_dict()["adversary.map.for_features"].shape == (16, 32)


def test_methods_share_one_cached_source_model(dataset_root, tmp_path, empty_cache):
    models = []
    for method_name, setting in [(SOURCE_ONLY, "uda"), ("shot", "uda"), ("cowa", "pda")]:
        _, _, run_inputs = prepare_run(dataset_root, tmp_path, method_name, setting)
        models.append(run_inputs[0].get_model())
    assert all(has_equal_weights(models[0], model) for model in models)
    assert len(list((empty_cache / "source-models").iterdir())) == 1


def test_shot_keeps_head_frozen(dataset_root, tmp_path):
    _, spec, run_inputs = prepare_run(dataset_root, tmp_path, "shot", "uda")
    assert has_equal_weights(train_method(spec, *run_inputs).model.head, run_inputs[0].get_model().head)


@pytest.mark.parametrize(("preset", "expected_module"), [("paper", "backbone"), ("frozen", "bottleneck")])
def test_co_learn_trains_bottleneck_only_when_backbone_is_frozen(
    dataset_root, tmp_path, preset, expected_module
):
    _, spec, run_inputs = prepare_run(dataset_root, tmp_path, "co-learn", "uda", preset=preset)
    initial_weights, trained_weights = (
        dict(method.model.named_parameters())
        for method in (interrupt_training(0, spec, *run_inputs), train_method(spec, *run_inputs))
    )
    assert {
        key.split(".")[0]
        for key in initial_weights
        if not torch.equal(initial_weights[key], trained_weights[key])
    } == {expected_module}


def test_tent_trains_only_normalization_and_stores_target_statistics(dataset_root, tmp_path):
    _, spec, run_inputs = prepare_run(dataset_root, tmp_path, "tent", "uda")
    source_model = run_inputs[0].get_model()
    method = train_method(spec, *run_inputs)
    model = method.model
    for source_layer, adapted_layer in zip(source_model.modules(), model.modules(), strict=True):
        is_unchanged = all(
            map(
                torch.equal,
                source_layer.parameters(recurse=False),
                adapted_layer.parameters(recurse=False),
                strict=True,
            )
        )
        assert is_unchanged != isinstance(adapted_layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)
    assert all(weight.requires_grad for weight in model.parameters())
    images = method.inputs.test_view(torch.arange(len(method.inputs)))
    assert torch.allclose(model.eval()(images).softmax(1), model.train()(images).softmax(1), atol=0.03)


def test_tent_rejects_model_without_normalization():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    with pytest.raises(CowaError, match="only normalization layers"):
        adapt(model, torch.randn(20, 8), "tent", preset="paper", device="cpu")


def test_adacontrast_uses_cosine_learning_rate_schedule(dataset_root, tmp_path):
    _, spec, run_inputs = prepare_run(dataset_root, tmp_path, "adacontrast", "uda", epochs=3)
    learning_rates = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: learning_rates.append(optimizer.param_groups[1]["lr"])
    ):
        train_method(spec, *run_inputs)
    assert learning_rates[-3:] == pytest.approx([2e-3, 1.5e-3, 0.5e-3])


@pytest.mark.parametrize("weight_decay", [0, 1])
def test_warmup_changes_parameters_only_by_weight_decay(dataset_root, tmp_path, weight_decay):
    overrides = ["warmup_epochs=2", f"weight_decay={weight_decay}"]
    _, spec, run_inputs = prepare_run(dataset_root, tmp_path, "cowa", "uda", overrides)
    source_model = run_inputs[0].get_model()
    adapted_model = train_method(spec, *run_inputs).model
    for before, after in zip(source_model.parameters(), adapted_model.parameters(), strict=True):
        scale = after.norm() / before.norm()
        torch.testing.assert_close(after, scale * before, atol=1e-5, rtol=0)
    scale = adapted_model.head.weight.norm() / source_model.head.weight.norm()
    assert (scale < 0.999) == bool(weight_decay)
    assert not has_equal_weights(source_model, adapted_model)


def test_learning_rate_decay_matches_formula(dataset_root, tmp_path):
    _, spec, run_inputs = prepare_run(dataset_root, tmp_path, "shot", "uda", epochs=4)
    learning_rates = [
        group["lr"] for group in interrupt_training(3, spec, *run_inputs).optimizers[0].param_groups
    ]
    assert learning_rates == pytest.approx(
        [initial_lr * (1 + 10 * 4 / 4) ** -0.75 for initial_lr in (1e-3, 1e-2)]
    )


@pytest.mark.parametrize("class_filter", ["owners", "paper"])
def test_method_never_predicts_dropped_class(dataset_root, tmp_path, class_filter):
    _, spec, (source_model, task, seed) = prepare_run(
        dataset_root, tmp_path, "cowa", "pda", [f"class_filter={class_filter}"]
    )
    method = train_method(spec, source_model, task, seed)
    assert method.model.kept.tolist() == [True, True, False, False]
    assert set(method.predict(source_model.pipeline.load_inputs(task.source)).labels.tolist()) == {0, 1}


@pytest.mark.parametrize("frozen", [False, True], ids=["fine-tuned", "frozen"])
@pytest.mark.parametrize(("method_name", "setting"), [("cowa", "pda"), ("cowa", "oda"), ("shot", "oda")])
def test_saved_model_reproduces_run_predictions_per_image(tmp_path, method_name, setting, frozen):
    write_domain(tmp_path / "data" / "day", CLASSES, count=10)
    write_domain(tmp_path / "data" / "dusk", CLASSES, count=10, brightness=0.9)
    options = {"save_models": True, "preset": "frozen" if frozen else "paper"}
    planner, spec, (source_model, task, seed) = prepare_run(
        tmp_path / "data", tmp_path, method_name, setting, **options
    )
    result = Run(planner.context, spec, source_model, task, seed).get_or_compute_result()
    expected = (
        train_method(spec, source_model, task, seed)
        .predict(source_model.pipeline.load_inputs(task.test))
        .labels
    )
    assert (expected == -1).any() == (setting == "oda")

    model, classes = load_model(tmp_path / "runs" / result.run / "model")
    images = (
        ImagePipeline(model.backbone, False, torch.device("cpu"))
        .load_inputs(task.test)
        .test_view(torch.arange(len(expected)))
    )
    assert classes == list(task.classes)
    assert [model.decide(*model.outputs(image[None])).item() for image in images] == expected.tolist()


@pytest.mark.parametrize(("sample_count", "batch_size"), [(65, 64), (3, 2), (2, 64), (128, 64)])
def test_shuffled_batches_cover_all_samples_without_singleton_batch(sample_count, batch_size):
    batches = sample_shuffled_batches(sample_count, batch_size)
    assert sorted(torch.cat(batches).tolist()) == list(range(sample_count))
    assert min(map(len, batches)) >= 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(("method_name", "setting"), METHOD_SETTINGS)
def test_run_reaches_minimum_accuracy_on_cuda(dataset_root, tmp_path, method_name, setting):
    overrides = (
        ["steps_per_epoch=60", "lr=0.01"] if issubclass(METHODS[method_name], SourceDataMethod) else []
    )
    planner, spec, run_inputs = prepare_run(
        dataset_root, tmp_path, method_name, setting, overrides, devices=["cuda"]
    )
    result = Run(planner.context, spec, *run_inputs).get_or_compute_result()
    assert (result.os_known if setting == "oda" else result.accuracy) >= 75
