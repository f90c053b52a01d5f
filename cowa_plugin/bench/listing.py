"""The output of `cowa list`."""

import inspect
from collections.abc import Callable, Iterable

from cowa_plugin import host
from cowa_plugin.data.registry import DATASETS, load_dataset_class
from cowa_plugin.errors import CowaError
from cowa_plugin.methods import METHODS, SourceDataMethod
from cowa_plugin.models.backbones import BACKBONES, TLLIB_ONLY
from cowa_plugin.presets import PRESETS
from cowa_plugin.report.formats import Table, format_terminal

TIMM_NOTE = "Any timm model works too, by name (see timm.list_pretrained()). The papers use resnet50.tv_in1k."


def format_listing(kind: str | None) -> str:
    """Return the name of the host library and the table for `kind`, or all tables if it is `None`."""
    tables: dict[str, Callable[[], str]] = {
        "methods": lambda: _format_table(
            METHODS.list_names(), _describe_method, "method", "settings", "source data"
        ),
        "datasets": lambda: _format_table(
            DATASETS.list_names(), _describe_dataset, "dataset", "default backbone"
        ),
        "backbones": lambda: (
            f"{_format_table(BACKBONES.list_names(), _describe_backbone, 'backbone')}\n\n{TIMM_NOTE}"
        ),
        "presets": lambda: _format_table(PRESETS, lambda name: ["", PRESETS[name].description], "preset"),
    }
    table_names = [kind] if kind else list(tables)
    return "\n\n".join([f"host: {host.get_host_library()}", *(tables[name]() for name in table_names)])


def _format_table(names: Iterable[str], describe_entry: Callable[[str], list[str]], *columns: str) -> str:
    rows = []
    for name in names:
        try:
            rows.append([name, *describe_entry(name)])
        except CowaError as error:  # A plugin that fails to load must not hide the other entries.
            rows.append([name, *[""] * len(columns), str(error)])
    return format_terminal(
        [Table("", [*columns, "requires", "description"], rows, text_column_count=len(columns) + 2)]
    )


def _format_requirement(needs_tllib: bool) -> str:
    if not needs_tllib:
        return ""
    return "TLlib" if host.get_host_library() == "tllib" else "TLlib (not installed)"


def _get_doc_summary(entry: object) -> str:
    return (inspect.getdoc(entry) or "").partition("\n")[0]


def _describe_method(name: str) -> list[str]:
    method = METHODS[name]
    source_data = "yes" if issubclass(method, SourceDataMethod) else "no"
    return [
        " ".join(method.settings),
        source_data,
        _format_requirement(method.needs_tllib),
        _get_doc_summary(method),
    ]


def _describe_dataset(name: str) -> list[str]:
    dataset = load_dataset_class(name)
    return [dataset.backbone, _format_requirement(dataset.needs_tllib), _get_doc_summary(dataset)]


def _describe_backbone(name: str) -> list[str]:
    factory = BACKBONES[name]
    return [_format_requirement(name in TLLIB_ONLY), _get_doc_summary(getattr(factory, "func", factory))]
