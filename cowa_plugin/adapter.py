"""`Adapter.fit`, the only path to an adapted model for the CLI, the benchmark runner and Python users."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin
from torch import Tensor, nn

from cowa_plugin import limits
from cowa_plugin.data.containers import Data, open_data
from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.data.intensity import resolve_intensity_range
from cowa_plugin.data.samples import TorchDatasetSource
from cowa_plugin.data.subset import Target
from cowa_plugin.engine.checkpoint import TrainingRecord
from cowa_plugin.engine.device import choose_device, restore_module
from cowa_plugin.engine.loop import EpochCallback, Monitor, run_training
from cowa_plugin.engine.options import RunOptions
from cowa_plugin.engine.teachers import check_teachers, compute_teacher_outputs
from cowa_plugin.engine.weight_fingerprints import compute_fit_fingerprint
from cowa_plugin.errors import CowaError
from cowa_plugin.evaluation import estimates
from cowa_plugin.evaluation.fit import FitEvaluator
from cowa_plugin.export.weights import to_original_module
from cowa_plugin.methods.registry import DEFAULT_METHOD
from cowa_plugin.methods.side_information import ClassPrior, build_user_labels, normalize_class_prior
from cowa_plugin.methods.source_free import SourceFreeMethod
from cowa_plugin.methods.spec import MethodSpec
from cowa_plugin.models.calibration import Calibration
from cowa_plugin.models.classifier import Classifier, Prediction
from cowa_plugin.models.copying import copy_module
from cowa_plugin.models.layers import ensure_trainable_layer
from cowa_plugin.models.wrapping import as_classifier, has_image_preprocessing
from cowa_plugin.presets import DEFAULT_PROMPT, PAPER, choose_default_preset, get_preset
from cowa_plugin.pseudo_labels import PseudoLabeler, SideInformation, queries
from cowa_plugin.records.evaluation import Evaluation, to_accuracy_comparison
from cowa_plugin.scoring import UNLABELED
from cowa_plugin.scoring.shift import CovariateShift, detect_covariate_shift
from cowa_plugin.scoring.unknowns import Detector
from cowa_plugin.seeding import use_seed
from cowa_plugin.settings import SETTINGS, Setting

logger = logging.getLogger(__name__)

MAX_TARGET_GROWTH = 4  # A target that is this much larger than the last one is adapted to again.


class NotFittedError(CowaError, exceptions.NotFittedError):
    """Also an `AttributeError`, so that `hasattr(adapter, "model_")` is false before `fit`."""


@dataclass(frozen=True)
class _FitConfig:
    """The validated constructor arguments of an `Adapter`, with defaults resolved."""

    spec: MethodSpec
    setting: Setting
    options: RunOptions
    teacher_names: list[str]


@dataclass(frozen=True, eq=False)
class _MethodInputs:
    model: Classifier
    target: BatchSource
    side_information: SideInformation
    keys: Tensor
    """The content hash of each sample, or its index if no label was ever trained on."""


class Adapter(ClassifierMixin, BaseEstimator):
    """Adapts a trained classifier to a new domain, from unlabeled samples and without source data.

    `cowa` is the method of Lee, Jung, Yim and Yoon, "Confidence Score for Source-Free Unsupervised Domain
    Adaptation", ICML 2022. `cowa+`, the default, extends it to any class distribution. `docs/method.md`
    describes all methods. `AdaptedClassifier` has scikit-learn's `fit(X)`, for pipelines.

    Args:
        method: The name of a source-free method, as in `cowa list methods`.
        setting: `uda` if the target has the model's classes, `pda` if it may lack some, `oda` if it may have
            unknown classes, and `opda` for both. The default is `uda`, or `oda` for a model with a detector.
        preset: `paper` fine-tunes all layers that are not frozen, and `last-stage` a ResNet's last stage.
            The default trains only the layers after the backbone, on cached features.
        class_shares: The class prior, if known: `"even"`, or K counts or proportions in logit order.
        guide: Frozen teacher models: `dino`, `clip` or timm model names. They are downloaded, and require
            the target's image files.
        prompt: The text template for `clip`, with `{}` for the class name.
        flip: Whether to flip image files horizontally at random during fine-tuning.
        device: `cpu`, `cuda` or `cuda:N`. The default is `cuda` if it is available.
        seed: The random seed.
        calibrate: Whether to fit a temperature, so that the confidence estimates the accuracy.
        **hyperparameters: Fields of the method's `Config`, such as `epochs=10`.

    Attributes:
        model_: After `fit`, the adapted copy, in float32, in eval mode and on the original's device.
        classes_: The class indices, 0 to K - 1.
        before_, after_: The `labels` (N), `confidence` (N) and `logits` (N x K) on the target, before and
            after adaptation.
        history_: For each epoch, the mean `loss` and the mean of each named loss term.
        notes_: Diagnostic messages, such as that the target was too small or a hyperparameter was ignored.
        verdict_: If ten or more `labels` are a random sample: the held-out accuracy as `before` and `after`,
            and the 95% confidence interval of the gain as `low` and `high`. Otherwise `None`.

    Example:
        >>> adapter = Adapter(setting="pda").fit(model, dataset)
        >>> labels = adapter.predict(dataset)
        >>> torch.save(adapter.export().state_dict(), "adapted.pth")
    """

    def __init__(
        self,
        method: str | MethodSpec = DEFAULT_METHOD,
        setting: Setting | None = None,
        *,
        preset: str | None = None,
        class_shares: ClassPrior | None = None,
        guide: str | Sequence[str] = (),
        prompt: str = DEFAULT_PROMPT,
        flip: bool = False,
        device: torch.device | str | None = None,
        seed: int = 0,
        calibrate: bool = True,
        **hyperparameters: object,
    ) -> None:
        self.method = method
        self.setting = setting
        self.preset = preset
        self.class_shares = class_shares
        self.guide = guide
        self.prompt = prompt
        self.flip = flip
        self.device = device
        self.seed = seed
        self.calibrate = calibrate
        self.hyperparameters = hyperparameters

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor arguments. `BaseEstimator` omits `**hyperparameters`."""
        return super().get_params(deep) | self.hyperparameters

    def set_params(self, **parameters: Any) -> Self:
        """Set constructor arguments or hyperparameters, and return this adapter."""
        arguments = {name: parameters.pop(name) for name in super().get_params() if name in parameters}
        self.hyperparameters = self.hyperparameters | parameters
        return super().set_params(**arguments)

    @torch.enable_grad()
    def fit(
        self,
        model: nn.Module,
        target: Data,
        *,
        labels: Mapping[int, int] | None = None,
        auxiliary: Collection[int] = (),
        classes: Sequence[str] | None = None,
        checkpoint: str | PathLike[str] | None = None,
        label: str | None = None,
        monitor: Monitor | None = None,
        on_epoch_end: EpochCallback | None = None,
    ) -> Self:
        """Adapt a copy of `model`.

        Args:
            model: Any module whose N x K logits come from a `Linear` layer: a full network, or only a head.
            target: The model's inputs: an N x ... tensor or array of images or embeddings, or a dataset,
                `DataLoader` or iterable that yields them alone, first in a tuple or in a dictionary. Their
                labels are ignored. A model from `load_model` also accepts paths, PIL images or a directory.
                A directory is indexed in path order, and a shuffled loader in the order of its dataset.
            labels: Class indices for some samples, by sample index. In an open set, -1 means unknown.
            auxiliary: The indices of labeled samples from elsewhere, such as an earlier batch. They train the
                model, but are not a sample of the target, so they are not evaluated.
            classes: The K class names, which `guide="clip"` requires.
            checkpoint: A file to save each epoch to, and to resume from if the other arguments are the same.
            label: The description on the progress bar.
            monitor: A callback that receives the method at the start of each epoch, and returns metrics for
                `history_`.
            on_epoch_end: A callback that receives the history after each epoch.

        Returns:
            This adapter.

        Raises:
            CowaError: If an argument or hyperparameter is invalid, or if the loss diverges.
        """
        config = self._validate_parameters(model, labels)
        checkpoint = Path(checkpoint) if checkpoint else None
        self.__dict__.pop("_method", None)  # A failed fit must not leave parts of two fits.
        self._accepts_images = isinstance(target, Target) or has_image_preprocessing(model)
        with (
            use_seed(self.seed, "model"),
            open_data(target, config.options.device, self._accepts_images) as (images, self._order),
        ):
            inputs = self._build_inputs(config, model, images, labels, classes, bool(checkpoint))
        holdout_model = copy_module(inputs.model) if labels else None
        evaluator = self._prepare_evaluator(config, inputs, auxiliary)
        method = evaluator.method
        _warn_ignored_hyperparameters(method, config.spec)
        suffixes = ("-verdict", "-verdict-2")
        fold_checkpoints = [checkpoint.with_stem(checkpoint.stem + name) for name in suffixes if checkpoint]
        if holdout_model:
            self._cross_validate(
                config, replace(inputs, model=holdout_model), evaluator, fold_checkpoints, monitor
            )
        record, after = self._train_method(
            method, label or config.spec.name, checkpoint, monitor, on_epoch_end
        )
        for path in fold_checkpoints:
            path.unlink(missing_ok=True)
        self._store_results(evaluator, record, after)
        return self

    def _validate_parameters(self, model: nn.Module, labels: Mapping[int, int] | None) -> _FitConfig:
        if not isinstance(model, nn.Module):
            raise CowaError(
                f"model must be a torch.nn.Module, got {type(model).__name__}; load_model reads a file, "
                "and AdaptedClassifier has scikit-learn's fit(X)"
            )
        backbone_name = model.backbone.name if isinstance(model, Classifier) else ""
        preset = get_preset(self.preset or choose_default_preset(backbone_name))
        device = choose_device(None if self.device is None else str(self.device))
        spec = (
            MethodSpec.from_recipes(self.method, [preset.recipe])
            if isinstance(self.method, str)
            else self.method
        )
        spec = spec.with_overrides(self.hyperparameters)
        setting = self.setting or get_default_setting(model)
        teacher_names = [self.guide] if isinstance(self.guide, str) else list(self.guide)
        spec.check_setting(setting, source_free=True)
        spec.check_side_information(self.class_shares, labels, teacher_names)
        check_teachers(teacher_names, self.prompt)
        return _FitConfig(spec, setting, RunOptions(preset, self.flip, device), teacher_names)

    def _build_inputs(
        self,
        config: _FitConfig,
        model: nn.Module,
        images: Target | TorchDatasetSource,
        labels: Mapping[int, int] | None,
        classes: Sequence[str] | None,
        has_checkpoint: bool,
    ) -> _MethodInputs:
        """Copy `model`, load `images`, and store what prediction and export need to know about them."""
        options, device = config.options, config.options.device
        self._original_model = None if isinstance(model, Classifier) else model
        self._original_device = next((weight.device for weight in model.parameters()), device)
        model = copy_module(model).to(device)
        if isinstance(images, TorchDatasetSource):
            self._example_batch = images.test_view(torch.zeros(2, dtype=torch.long))
            model = as_classifier(model, self._example_batch)
        assert isinstance(model, Classifier)
        first_linear = next(layer for layer in model.head.modules() if isinstance(layer, nn.Linear))
        limits.check_adaptation_size(len(images.indices), first_linear.in_features, model.num_classes)
        if isinstance(images, Target):
            model.backbone.preprocessing = resolve_intensity_range(
                model.backbone.preprocessing, images.domain
            )

        side_information = self._build_side_information(config, model.num_classes, images, labels, classes)
        self._fingerprint = ""
        if has_checkpoint:
            settings = self._collect_settings(config, side_information, classes)
            self._fingerprint = compute_fit_fingerprint(model, images, settings)

        self._pipeline = options.create_pipeline(model.backbone)
        target_inputs = self._pipeline.load_inputs(images)
        # The model is already a copy, so full fine-tuning needs no second copy of its backbone.
        if options.preset.name != PAPER:
            model = self._pipeline.build_training_model(model)
        keys = torch.arange(len(target_inputs))
        if labels or len(model.calibration.trained_keys):
            keys = estimates.compute_sample_keys(images)
        return _MethodInputs(ensure_trainable_layer(model).to(device), target_inputs, side_information, keys)

    def _build_side_information(
        self,
        config: _FitConfig,
        class_count: int,
        images: Target | TorchDatasetSource,
        labels: Mapping[int, int] | None,
        classes: Sequence[str] | None,
    ) -> SideInformation:
        device = config.options.device
        class_prior = normalize_class_prior(self.class_shares, class_count, device)
        if classes is not None and len(classes) != class_count:
            raise CowaError(
                f"classes must have one name for each of the model's {class_count} classes, "
                f"got {len(classes)} names"
            )
        is_open_set = SETTINGS[config.setting].open
        user_labels = build_user_labels(
            {} if labels is None else labels, len(images.indices), class_count, is_open_set
        )
        teacher_outputs = compute_teacher_outputs(config.teacher_names, images, classes, self.prompt, device)
        return SideInformation(user_labels[self._order.argsort()].to(device), class_prior, *teacher_outputs)

    def _collect_settings(
        self, config: _FitConfig, side_information: SideInformation, classes: Sequence[str] | None
    ) -> tuple[object, ...]:
        """Return all that decides the weights besides the model and the target."""
        spec, class_prior = config.spec, side_information.class_shares
        return (
            (spec.name, spec.config, config.setting, config.options.compute_fingerprint(), self.seed),
            side_information.answers.tolist(),
            None if class_prior is None else class_prior.tolist(),
            config.teacher_names and (sorted(config.teacher_names), self.prompt, classes),
        )

    def _prepare_evaluator(
        self, config: _FitConfig, inputs: _MethodInputs, auxiliary: Collection[int]
    ) -> FitEvaluator:
        """Test for a shift from the model's last domain, and prepare the method."""
        model, calibration = inputs.model, inputs.model.calibration
        is_target = ~torch.isin(torch.arange(len(self._order)), self._order[list(auxiliary)])
        if not is_target.any() or (inputs.side_information.answers.cpu()[~is_target] == UNLABELED).any():
            raise CowaError("auxiliary must index labeled samples, and not all of the target")
        shift = None
        if calibration.statistics:
            indices = is_target.nonzero()[:, 0]
            indices = indices[estimates.get_subsample(len(indices), model.num_classes)]
            features = estimates.extract_features(model, inputs.target, indices)
            shift = detect_covariate_shift(calibration.statistics, features)
        if shift and not (shift.is_detected or calibration.is_adapted):
            inputs = replace(inputs, side_information=replace(inputs.side_information, is_source_domain=True))
        class_mask = model.kept.clone()
        is_kept = _is_already_adapted(config.spec, inputs, shift)
        if is_kept:
            config = replace(config, spec=config.spec.with_overrides({"epochs": 0}))
        method, before = self._prepare_method(config, inputs)
        if is_kept:
            method.messages.append("No shift was detected since the model's last adaptation, so it is kept.")
        before = before.apply_temperature(calibration.temperature, class_mask)
        return FitEvaluator(method, before, calibration, shift, inputs.keys, is_target)

    def _cross_validate(
        self,
        config: _FitConfig,
        inputs: _MethodInputs,
        evaluator: FitEvaluator,
        checkpoints: Sequence[Path],
        monitor: Monitor | None,
    ) -> None:
        def train_copy(fold: int, labels: Tensor) -> tuple[SourceFreeMethod, Prediction]:
            side_information = replace(evaluator.method.hints, answers=labels.to(inputs.target.device))
            copied_inputs = replace(
                inputs, model=copy_module(inputs.model), side_information=side_information
            )
            method, _ = self._prepare_method(config, copied_inputs)
            checkpoint = checkpoints[fold] if checkpoints else None
            return method, self._train_method(method, "held-out evaluation", checkpoint, monitor)[1]

        evaluator.cross_validate(train_copy)

    def _prepare_method(
        self, config: _FitConfig, inputs: _MethodInputs
    ) -> tuple[SourceFreeMethod, Prediction]:
        """Return the untrained method and the source model's predictions."""
        spec = config.spec
        assert issubclass(spec.method, SourceFreeMethod)
        inputs.model.calibration = Calibration()  # Methods train at temperature 1.
        with use_seed(self.seed, "method"):
            method = spec.method(spec.config, config.setting, inputs.model, inputs.target)
            method.hints = inputs.side_information
            return method, method.prepare()

    def _train_method(
        self,
        method: SourceFreeMethod,
        description: str,
        checkpoint: Path | None,
        monitor: Monitor | None,
        on_epoch_end: EpochCallback | None = None,
    ) -> tuple[TrainingRecord, Prediction]:
        """Return the training record and the adapted model's predictions."""
        record = run_training(
            method, self.seed, description, checkpoint, monitor, on_epoch_end, self._fingerprint
        )
        with use_seed(self.seed, "prediction"):
            return record, method.predict(method.inputs)

    def _store_results(self, evaluator: FitEvaluator, record: TrainingRecord, after: Prediction) -> None:
        method, before, model = evaluator.method, evaluator.before, evaluator.method.model
        if not method.config.epochs:
            model.calibration = evaluator.calibration
        elif self.calibrate:
            model.calibration = evaluator.calibrate(after)
        else:
            model.calibration = Calibration(trained_keys=evaluator.get_trained_keys())
        after = after.apply_temperature(model.calibration.temperature, model.kept)
        after = after.apply_user_labels(evaluator.user_labels)
        self._method, self._evaluator = method, evaluator
        self._adapted_model: Classifier | None = None
        self.classes_ = np.arange(method.model.num_classes)
        self.before_ = before.select_samples(self._order)
        self.after_ = after.select_samples(self._order)
        self.seconds_, self.history_ = record
        self.notes_ = method.messages
        self.verdict_ = to_accuracy_comparison(self.evaluate()) if evaluator.holdout else None

    def evaluate(
        self, labels: Mapping[int, int] | None = None, classes: Sequence[str] | None = None
    ) -> Evaluation:
        """Evaluate the adapted model on the target of `fit`, with the source model as the baseline.

        Args:
            labels: Class indices by sample index. Samples whose labels were trained on are not scored. The
                default is the held-out evaluation of the labels that `fit` received, if there is one.
            classes: The K class names for the result. The default is the class indices.

        Returns:
            The result of `cowa_plugin.evaluate`, without `coverage` and `gate`.

        Raises:
            CowaError: If the adapter is not fitted, or `labels` is invalid.
        """
        class_count, inverse_order = self._get_fitted_method().model.num_classes, self._order.argsort()
        true_labels = build_user_labels(labels or {}, len(inverse_order), class_count, open_set=True)
        names = list(map(str, self.classes_ if classes is None else classes))
        after = self.after_.select_samples(inverse_order)
        return self._evaluator.evaluate(after, true_labels[inverse_order], names)

    @property
    def model_(self) -> Classifier:
        """The adapted model."""
        method = self._get_fitted_method()
        if self._adapted_model is None:
            model = copy_module(self._pipeline.restore_full_model(method.model))
            self._adapted_model = restore_module(model, self._original_device).eval()
        return self._adapted_model

    def export(self) -> nn.Module:
        """Convert the adapted model to the class and state-dict keys of the model that `fit` received.

        Any inserted layer, the temperature and the class mask are folded into the head. The result never
        predicts "unknown"; use `model_` for that.

        Returns:
            A new module, in float32 and eval mode.

        Raises:
            CowaError: If the adapter is not fitted.
        """
        model = self.model_
        if self._original_model is None:
            return copy_module(model)
        return to_original_module(model, self._original_model, self._example_batch.to(self._original_device))

    def outputs(self, data: Data) -> Prediction:
        """Run the adapted model.

        Args:
            data: N samples, in any format that `fit` accepts.

        Returns:
            Their `labels`, `confidence` and `logits`.

        Raises:
            CowaError: If the adapter is not fitted, or `data` is invalid.
        """
        method = self._get_fitted_method()
        with use_seed(self.seed, "prediction"):
            inputs, order = self._load_inputs(data)
            return method.predict(inputs).select_samples(order)

    def predict(self, data: Data) -> np.ndarray:
        """Predict labels.

        Args:
            data: N samples, as for `outputs`.

        Returns:
            N class indices, with -1 for an unknown sample.

        Raises:
            CowaError: If the adapter is not fitted, or `data` is invalid.
        """
        return self.outputs(data).labels.numpy()

    def predict_proba(self, data: Data) -> np.ndarray:
        """Predict calibrated class probabilities.

        Args:
            data: N samples, as for `outputs`.

        Returns:
            N x K probabilities of the known classes.

        Raises:
            CowaError: If the method's `predict` returns no logits.
        """
        logits = self.outputs(data).logits
        if logits is None:
            raise CowaError("predict_proba requires logits, but this method's predict returns none")
        return logits.softmax(1).numpy()

    def transform(self, data: Data) -> np.ndarray:
        """Extract features.

        Args:
            data: N samples, as for `outputs`.

        Returns:
            The N x D input of the adapted model's head.

        Raises:
            CowaError: If the adapter is not fitted, or `data` is invalid.
        """
        inputs, order = self._load_inputs(data)
        features, _ = self._method.model.compute_outputs(inputs)
        return features.cpu()[order].numpy()

    def questions(self, count: int = queries.DEFAULT_QUERY_COUNT) -> list[int]:
        """Select active-learning queries: the target samples to label next, for `fit(labels=...)`.

        The first twenty are the most representative. After that, every second one is random, for `verdict_`.

        Args:
            count: The maximum number of queries.

        Returns:
            Sample indices.

        Raises:
            CowaError: If the adapter is not fitted.
        """
        method = self._get_fitted_method()
        mask = self._evaluator.is_target.to(method.inputs.device)
        hints, cosines = method.hints, method.hints.name_cosines
        hints = replace(
            hints, answers=hints.answers[mask], name_cosines=None if cosines is None else cosines[mask]
        )
        indices = queries.select_queries(method.embeddings[mask], method.source_logits[mask], hints, count)
        return self._order.argsort()[mask.cpu()][indices].tolist()

    def unfamiliar_groups(self) -> list[list[int]]:
        """Cluster the target's out-of-distribution samples.

        In an open set, they are the unknown samples. In a closed set, their predicted class may be wrong.

        Returns:
            The sample indices of each group, largest group first.

        Raises:
            CowaError: If the adapter is not fitted.
        """
        method = self._get_fitted_method()
        user_indices = self._order.argsort()
        if method.shift.open:
            labels = self.after_.labels[user_indices]
        else:
            labels = method.run_pseudo_labeler(PseudoLabeler(detects_unknowns=True, expect_unknowns=0)).labels
        groups = queries.group_similar_samples(
            method.embeddings, (labels.cpu() < 0) & self._evaluator.is_target
        )
        return [user_indices[indices].tolist() for indices in groups]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_method")

    def _get_fitted_method(self) -> SourceFreeMethod:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("this Adapter is not fitted yet; call fit(model, target) first")
        return self._method

    def _load_inputs(self, data: Data) -> tuple[BatchSource, Tensor]:
        """Return `data` as inputs of the fitted method, and the indices that restore its sample order."""
        device = self._get_fitted_method().inputs.device
        with open_data(data, device, self._accepts_images) as (images, order):
            return self._pipeline.load_inputs(images), order


def get_default_setting(model: nn.Module) -> Setting:
    """Return `oda` if `model` has an unknown detector, and `uda` otherwise."""
    return "oda" if isinstance(model, Classifier) and type(model.detector) is not Detector else "uda"


def _is_already_adapted(spec: MethodSpec, inputs: _MethodInputs, shift: CovariateShift | None) -> bool:
    """Return whether the default method has nothing new to learn from, and would only reinforce errors."""
    calibration, side_information = inputs.model.calibration, inputs.side_information
    if not (calibration.is_adapted and calibration.statistics and shift) or shift.is_detected:
        return False
    sample_count = len(estimates.get_subsample(len(inputs.target), inputs.model.num_classes))
    return (
        (spec.name == DEFAULT_METHOD and not spec.overrides)
        and not (side_information.is_informative or (side_information.answers != UNLABELED).any())
        and bool(inputs.model.kept.all())  # A dropped class must be able to return.
        and sample_count <= MAX_TARGET_GROWTH * int(calibration.statistics.counts.sum())
    )


def _warn_ignored_hyperparameters(method: SourceFreeMethod, spec: MethodSpec) -> None:
    """Report the overrides that have no effect. That depends on the data, so it is not an error."""
    ignored_names = method.get_ignored_hyperparameters()
    overrides = [f"{name}={value}" for name, value in spec.overrides.items() if name in ignored_names]
    if overrides:
        message = (
            f"{spec.name} ignores {', '.join(overrides)}: not used by the training procedure that it "
            "selected for this target."
        )
        logger.warning(message)
        method.messages.append(message)


def adapt(
    model: nn.Module,
    dataset: Data,
    method: str = DEFAULT_METHOD,
    setting: Setting | None = None,
    **options: Any,
) -> Classifier:
    """Adapt a copy of `model`: short for `Adapter(method, setting, **options).fit(model, dataset).model_`.

    Args:
        model: The source model, as for `Adapter.fit`.
        dataset: The unlabeled target, as for `Adapter.fit`.
        method: The name of a source-free method.
        setting: `uda`, `pda`, `oda` or `opda`.
        **options: Other arguments of `Adapter`.

    Returns:
        A model that returns N x K logits. Its `decide(*outputs(batch))` returns N labels (-1: unknown).

    Raises:
        CowaError: If an argument or hyperparameter is invalid, or if the loss diverges.
    """
    return Adapter(method, setting, **options).fit(model, dataset).model_
