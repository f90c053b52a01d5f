"""One module per method. Importing a module registers its methods."""

# isort: off
from cowa_plugin.methods import source_only, cowa, cowa_plus, shot, neighborhood  # noqa: F401
from cowa_plugin.methods import glc, co_learn, adacontrast, tent, baselines  # noqa: F401

# isort: on
from cowa_plugin.methods.registry import METHODS, SOURCE_ONLY, register_method
from cowa_plugin.methods.source_data import SourceDataMethod
from cowa_plugin.methods.source_free import SourceFreeMethod

__all__ = ["METHODS", "SOURCE_ONLY", "SourceDataMethod", "SourceFreeMethod", "register_method"]
