"""The registry of methods."""

from collections.abc import Callable

from cowa_plugin.methods.base import Method
from cowa_plugin.registry import Registry

SOURCE_ONLY = "source-only"
DEFAULT_METHOD = "cowa+"
"""The default of `cowa adapt` and `Adapter`."""
METHODS: Registry[type[Method]] = Registry("method", "cowa_plugin.methods")


def register_method[M: type[Method]](name: str, replaceable: bool = False) -> Callable[[M], M]:
    """Register a subclass of `SourceFreeMethod` or `SourceDataMethod`.

    Args:
        name: The case-insensitive value of `method` that selects the class.
        replaceable: Whether an entry point or a later registration called `name` overrides this one.
            Built-in methods set it if a user's package may define the same name, such as `tent`.

    Returns:
        A class decorator, which returns the class unchanged.

    Raises:
        CowaError: From the decorator, if a method that is not replaceable already has `name`.
    """

    def register_class(method: M) -> M:
        METHODS.add_item(name, method, replaceable)
        return method

    return register_class
