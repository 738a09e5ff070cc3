"""What a job knows of the recipe that it is a step of.

On its own, a job refuses to replace or drop an attachment that it was not asked to. In a recipe, the steps that follow
make their attachments again, so the job may do both to those, and to no others.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

_current: ContextVar["InARecipe | None"] = ContextVar("recipe", default=None)


@dataclass(frozen=True)
class InARecipe:
    """The place of one step in a running recipe."""

    before: Mapping[str, Collection[str]]  # by a dataset's URL: the attachments that the earlier steps make
    ahead: Mapping[str, Collection[str]]  # likewise, those that this step and the later ones make
    overwrite: bool  # whether the user has passed --overwrite. A step may also be redone without

    @staticmethod
    def current() -> "InARecipe | None":
        return _current.get()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
