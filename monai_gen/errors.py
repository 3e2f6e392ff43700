"""Errors that the user can fix, worded for the user."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class UserError(ValueError):
    """Bad input or settings. The bundle runner prints the message without a traceback.

    Example::

        raise UserError("site is 'east', which the model has not seen. Use north or south.")
    """


def raise_problems(heading: str, problems: Sequence[str]) -> None:
    """Raise one error that lists every problem, if there is any."""
    if problems:
        raise UserError("\n  - ".join([heading, *problems]))


@contextmanager
def collected(problems: list[str], *, prefix: str = "") -> Iterator[None]:
    """Add the block's ``UserError`` to ``problems``, and go on."""
    try:
        yield
    except UserError as error:
        problems.append(f"{prefix}{error}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, or an empty string."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def brief(items: Iterable[object], limit: int = 12) -> str:
    """The first items, comma-separated, and how many were left out."""
    words = [str(item) for item in items]
    return ", ".join(words[:limit]) + (f" and {len(words) - limit} more" if len(words) > limit else "")
