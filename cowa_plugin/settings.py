"""The settings `uda`, `pda`, `oda` and `opda`: how the target's classes may differ from the source's."""

from typing import Literal, NamedTuple

Setting = Literal["uda", "pda", "oda", "opda"]


class CategoryShift(NamedTuple):
    partial: bool
    """The target may lack some of the source's classes."""
    open: bool
    """The target may contain classes that the source lacks."""


SETTINGS: dict[str, CategoryShift] = {
    "uda": CategoryShift(partial=False, open=False),
    "pda": CategoryShift(partial=True, open=False),
    "oda": CategoryShift(partial=False, open=True),
    "opda": CategoryShift(partial=True, open=True),
}
