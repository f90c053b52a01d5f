"""Exceptions for invalid user input, and formatting of their messages."""

import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED_CHOICES = 12


class CowaError(ValueError):
    """Invalid input. The command line prints the message as one line, with no traceback."""


class PartialFailureError(CowaError):
    """Some runs failed. `failures` describes them, and `output` reports the successful ones."""

    def __init__(self, message: str, failures: Iterable[str], output: str) -> None:
        super().__init__(message)
        self.failures = list(failures)
        self.output = output


def create_choice_error(category: str, name: str, choices: Iterable[str]) -> CowaError:
    """Return the error for a `name` that is not in `choices`, with close matches as suggestions."""
    canonical_names = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(name.casefold(), canonical_names, n=5)
    if matches:
        suggestion = f"did you mean {', '.join(canonical_names[match] for match in matches)}?"
    elif len(canonical_names) <= _MAX_LISTED_CHOICES:
        suggestion = f"choose from {', '.join(canonical_names.values())}"
    else:
        suggestion = f"none of the {len(canonical_names)} known names is close"
    return CowaError(f"unknown {category} {name!r}; {suggestion}")


def summarize_exception(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if there is none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def escape_control_characters(text: str) -> str:
    """Escape the unprintable characters of `text`, so that none moves the cursor or breaks a line."""
    return "".join(character if _is_displayable(character) else ascii(character)[1:-1] for character in text)


def _is_displayable(character: str) -> bool:
    """Accept Unicode spaces and joiners too, which occur in screenshot names, Persian and emoji."""
    return character.isprintable() or unicodedata.category(character) == "Zs" or character in "\u200c\u200d"
