"""Metrics that the user writes: functions of the eval set's predictions and rows."""

import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, cast

from raytrain_app.errors import JobError, UsersCodeError, first_line

Metric = Callable[[list[str], list[dict[str, Any]]], float | Mapping[str, float]]
"""Scores the replies to the eval set, given those replies and their rows. It returns one number, or several by name."""


class MetricError(UsersCodeError):
    """A user's metric failed, or returned something that can't be reported."""

    what = "the metric"


@dataclass(frozen=True)
class OwnMetrics:
    pickled: bytes  # the functions, by value wherever the workers may lack their source
    rows: dict[int, dict[str, Any]]  # the eval set's, by their numbers in the token cache

    def score(self, predictions: Mapping[int, str], built_in: Collection[str] = ("loss",)) -> dict[str, float]:
        """Calls the functions. `predictions` has the reply to some of the rows, by number."""
        scores = {}
        for name, value, function in self._measured(predictions):
            if name in built_in:
                raise MetricError(
                    f"eval.metrics: {_name_of(function)} gave a value as {name}, which raytrain reports itself; "
                    f"give yours another name, such as my_{name}."
                )
            scores[name] = value
        return scores

    def directions(self, references: Mapping[int, str]) -> dict[str, str | None]:
        """Returns `min` or `max` for each metric, or None where that is unknown.

        A function may state it as `greater_is_better`. Otherwise the right replies must score better than the same
        replies given to the wrong rows.
        """
        distinct = list(dict.fromkeys(references.values()))
        another = dict(zip(distinct, [*distinct[1:], *distinct[:1]], strict=True))
        wrong = self.score({number: another[text] for number, text in references.items()})
        directions: dict[str, str | None] = {}
        for name, right, function in self._measured(references):
            stated = getattr(function, "greater_is_better", None)
            is_greater_better = stated.get(name) if isinstance(stated, Mapping) else stated
            if is_greater_better is None and _differ(right, wrong.get(name, right)):
                is_greater_better = right > wrong[name]
            if is_greater_better is None:
                directions[name] = None
            else:
                directions[name] = "max" if is_greater_better else "min"
        return directions

    def _measured(self, predictions: Mapping[int, str]) -> Iterator[tuple[str, float, Metric]]:
        """Yields the name and the value of each metric, with the function that gave it."""
        taken = set()
        with _users_code("importing a metric on the worker"):
            functions = pickle.loads(self.pickled)
        for function in functions:
            name = _name_of(function)
            with _users_code(name):
                value = function(list(predictions.values()), [self.rows[number] for number in predictions])
            by_name = value if isinstance(value, Mapping) else {name: value}
            for key, number in by_name.items():
                if not isinstance(number, Real) or str(key) in taken:
                    raise MetricError(
                        f"eval.metrics: {name} gave {number!r:.40} as {key}; return a number, or a dict of numbers, "
                        "under a name that no other metric has."
                    )
                taken.add(str(key))
                yield str(key), float(number), function


def _name_of(function: Metric) -> str:
    return getattr(function, "__name__", type(function).__name__).strip("<>")


@contextmanager
def _users_code(subject: str) -> Iterator[None]:
    """Turns a failure into a `MetricError`. An exit would otherwise end the process, and perhaps with status 0."""
    try:
        yield
    except SystemExit as error:
        raise MetricError(f"eval.metrics: {subject} called sys.exit({error.code!r}); take that call out.") from error
    except Exception as error:
        raise MetricError(f"eval.metrics: {subject} raised {type(error).__name__}: {first_line(error)}.") from error


def _differ(first: float, second: float) -> bool:
    """Tells whether two scores differ by more than the order of summing would explain."""
    return abs(first - second) > 1e-9 * max(abs(first), abs(second))


def imported(names: Iterable[str]) -> list[Metric]:
    """Returns the functions that the job names as `module:function`. A module may lie in the working folder."""
    functions = []
    for name in names:
        if ":" not in name:  # a built-in metric
            continue
        try:
            with _importing_from_here():
                functions.append(resolve_name(name))
        except SystemExit as error:
            raise JobError(
                f"eval.metrics: importing {name} called sys.exit({error.code!r}); "
                'move the module\'s script under `if __name__ == "__main__":`.'
            ) from None
        except Exception as error:  # whatever the module raises when it runs
            raise JobError(
                f"eval.metrics: can't import {name} ({first_line(error)}); "
                "put its module in the working folder, or install it."
            ) from None
        if not callable(functions[-1]):
            raise JobError(f"eval.metrics: {name} is not a function; name one that takes predictions and rows.")
    return functions


def pickled(functions: Sequence[Metric]) -> bytes:
    import cloudpickle

    modules = {sys.modules.get(getattr(function, "__module__", "")) for function in functions}
    own = [module for module in modules if module and _is_users_module(module)]
    try:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        return cast(bytes, cloudpickle.dumps(list(functions)))
    except Exception as error:
        raise JobError(
            f"eval.metrics: a metric can't be sent to the workers ({first_line(error)}); "
            "create such objects inside the function."
        ) from None
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _is_users_module(module: ModuleType) -> bool:
    """Tells whether the module comes from a file that is not installed, which the workers may therefore lack."""
    file = getattr(module, "__file__", None)
    if not file:
        return False
    return "site-packages" not in file


@contextmanager
def _importing_from_here() -> Iterator[None]:
    sys.path.insert(0, str(Path.cwd()))
    try:
        yield
    finally:
        sys.path.remove(str(Path.cwd()))
