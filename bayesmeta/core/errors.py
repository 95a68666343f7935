"""The errors that bad models, data and arguments raise."""


class BayesmetaError(ValueError):
    """Base of every error that bayesmeta raises on purpose."""


class ArgumentError(BayesmetaError):
    """An argument has an improper type or value."""


class ModelError(BayesmetaError):
    """The prior, a kernel, a cost or a loss can't be used as written."""


class HistoryError(BayesmetaError):
    """A step names an unavailable computation, or an outcome that the model rules out."""

    step: int | None = None  # the position of the step at fault, if one is known
    detail = ""  # what the message says after that step's number

    @classmethod
    def at(cls, step: int, computation: object, why: object) -> "HistoryError":
        """The error that blames one step, which a caller who numbers steps otherwise can reword."""
        detail = f" (computation {computation!r}): {why}"
        error = cls(f"Step {step}{detail}")
        error.step, error.detail = step, detail
        return error


class InferenceError(BayesmetaError):
    """The requested method doesn't apply, or its diagnostics could not be made to pass."""


class PolicyError(BayesmetaError):
    """A policy returned something that can't be played."""


class LimitError(BayesmetaError):
    """The work asked for is past a stated limit."""


class SlowModelWarning(UserWarning):
    """One of a problem's functions can't be vectorised, and so runs in a Python loop over worlds."""
