"""Lets the table reader check past results against a problem's model."""

from contextlib import suppress

from ..core import arguments
from ..core.errors import HistoryError, InferenceError
from ..core.history import History, Label
from ..core.outcomes import Layout
from ..core.problem import Problem
from ..inference.analysis import Analysis
from ..inference.belief import infer


class TableModel:
    """`core.tables.Model` for one problem."""

    def __init__(self, problem: Problem) -> None:
        arguments.instance("problem", problem, Problem)
        self._problem, self._analysis = problem, Analysis.of(problem, None)

    def layout(self, computation: Label, history: History) -> Layout:
        return self._analysis.call(lambda: self._analysis.program.layout(computation, history), check=False)

    def objection(self, history: History) -> tuple[int, str] | None:
        try:
            with suppress(InferenceError):  # no row is at fault, and another method may succeed
                infer(self._problem, history, seed=0)
        except HistoryError as error:
            if error.step is None:
                raise
            return error.step, error.detail
        return None
