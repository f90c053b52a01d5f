"""A registry of named items: built-in ones, and those that other packages add through entry points."""

import sys
from functools import cache
from importlib.metadata import EntryPoints, entry_points

from cowa_plugin.errors import CowaError, create_choice_error, summarize_exception


@cache
def _scan_entry_points(search_path: tuple[str, ...]) -> EntryPoints:
    """Read the metadata of all distributions, which is slow, once for each value of `sys.path`."""
    return entry_points()


class Registry[T]:
    """Names are case-insensitive. An entry point is imported on first lookup."""

    def __init__(self, category: str, entry_point_group: str) -> None:
        self.category = category
        self.entry_point_group = entry_point_group
        self._items: dict[str, T] = {}
        self._replaceable_names: set[str] = set()

    def add_item(self, name: str, item: T, replaceable: bool = False) -> T:
        """Register `item`. If `replaceable`, an entry point or a later item called `name` overrides it."""
        self._remove_replaceable([name])
        if name.casefold() in map(str.casefold, self._items):
            raise CowaError(f"a {self.category} named {name!r} is already registered")
        self._items[name] = item
        if replaceable:
            self._replaceable_names.add(name)
        return item

    def _get_entry_points(self) -> EntryPoints:
        return _scan_entry_points(tuple(sys.path)).select(group=self.entry_point_group)

    def list_names(self) -> list[str]:
        installed_names = sorted(self._get_entry_points().names)
        self._remove_replaceable(installed_names)
        return list(dict.fromkeys([*self._items, *installed_names]))

    def _remove_replaceable(self, names: list[str]) -> None:
        for name in list(self._replaceable_names):
            if name.casefold() in map(str.casefold, names):
                self._replaceable_names.remove(name)
                del self._items[name]

    def resolve_name(self, name: str) -> str:
        """Return the registered name that equals `name`, ignoring case."""
        for registered_name in self.list_names():
            if registered_name.casefold() == name.casefold():
                return registered_name
        raise create_choice_error(self.category, name, self.list_names())

    def __contains__(self, name: str) -> bool:
        return name.casefold() in map(str.casefold, self.list_names())

    def __getitem__(self, name: str) -> T:
        name = self.resolve_name(name)
        if name not in self._items:
            entry_point = self._get_entry_points()[name]
            try:
                self._items[name] = entry_point.load()
            except Exception as error:
                raise CowaError(
                    f"the {self.category} {name!r} from {entry_point.value} failed to load: "
                    f"{summarize_exception(error)}"
                ) from error
        return self._items[name]
