"""Declares a case: a function that every rank of a group calls with a `Rank`."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

Body = TypeVar("Body", bound=Callable[..., None])

#: In a mixed group, even ranks use torch and odd ranks Paddle.
FRAMEWORKS = ("torch", "paddle", "numpy", "mixed")
WITH_AUTOGRAD = ("torch", "paddle", "mixed")


class Case(NamedTuple):
    body: Callable[..., None]
    arguments: dict[str, Any]
    label: str
    sizes: Sequence[int]
    any_size: bool
    frameworks: Sequence[str]
    cpu_only: bool

    @property
    def family(self) -> str:
        return self.body.__module__.rpartition(".")[2]

    @property
    def name(self) -> str:
        return f"{self.family}.{self.body.__name__}" + (f"[{self.label}]" if self.label else "")

    def size_within(self, ranks: int) -> int | None:
        """The largest group that the case can use, if any."""
        if self.any_size or not self.sizes:
            return ranks
        return max((size for size in self.sizes if size <= ranks), default=None)


CASES: list[Case] = []


def case(
    rows: Mapping[str, Sequence[Any]] | Sequence[Sequence[Any]] = ((),),
    *,
    sizes: Sequence[int] = (),
    any_size: bool = False,
    frameworks: Sequence[str] = FRAMEWORKS,
    cpu_only: bool = False,
    **choices: Iterable[Any],
) -> Callable[[Body], Body]:
    """Adds a case for each of `rows`, which are positional arguments, and each mix of `choices`.

    It holds only for groups of `sizes`, unless `any_size` says that those just save the tests time.
    """
    labelled = rows if isinstance(rows, Mapping) else {_label(row): row for row in rows}

    def add(body: Body) -> Body:
        names = [*inspect.signature(body).parameters][1:]
        for (label, row), *chosen in itertools.product(labelled.items(), *choices.values()):
            arguments = dict(zip([*names[: len(row)], *choices], [*row, *chosen], strict=True))
            label = _label([label, *chosen] if label else chosen)
            CASES.append(Case(body, arguments, label, sizes, any_size, frameworks, cpu_only))
        return body

    return add


def _label(values: Iterable[Any]) -> str:
    return "-".join(getattr(value, "__name__", str(value)) for value in values)
