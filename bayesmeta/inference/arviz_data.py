"""The one constructor of ArviZ data, whose own `from_dict` means different things in 0.23 and 1.x."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_WITHOUT_DRAWS = ("observed_data", "constant_data")
_RESERVED = ("chain", "draw", "", ".", "..")  # ArviZ's dimensions, and what a DataTree or netCDF takes for a path


class Variable(NamedTuple):
    """An array that starts with a chain and a draw dimension, except in observed and constant data."""

    name: str
    values: np.ndarray
    axis: str | None = None  # the dimension that follows
    labels: Sequence[Any] = ()  # its coordinates
    shared: bool = True  # False if the variable has only some of the group's labels, and so a dimension of its own


def coordinates(labels: Iterable[Any]) -> dict[Any, str]:
    """A different text for each label, even if both 1 and "1" are among them."""
    texts = {label: str(label) for label in labels}
    return texts if len(set(texts.values())) == len(texts) else {label: repr(label) for label in texts}


def inference_data(groups: Mapping[str, Sequence[Variable]], attrs: Mapping[str, Any] | None = None) -> Any:
    """An `InferenceData` under ArviZ 0.x, and a `DataTree` under 1.x. `attrs` go on the whole and on each group."""
    import arviz as az
    import xarray as xr

    attrs = dict(attrs or {})
    datasets = {
        group: xr.Dataset(*_laid_out(variables, [] if group in _WITHOUT_DRAWS else ["chain", "draw"]), attrs)
        for group, variables in groups.items()
        if variables
    }
    if az.__version__.startswith("0."):
        return az.InferenceData(attrs=attrs, **datasets)
    tree = xr.DataTree.from_dict(datasets)
    tree.attrs.update(attrs)
    return tree


def _laid_out(variables: Sequence[Variable], leading: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A group's arrays and coordinates, which share one set of names."""
    taken = {*_RESERVED, *(variable.axis for variable in variables if variable.shared)}

    def claim(name: str) -> str:
        name = name.replace("/", "_")
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    # No name that can stay is given to another variable, or to a dimension that is made up here.
    firsts = {variable.name: n for n, variable in reversed(list(enumerate(variables)))}
    kept = {n: name for name, n in firsts.items() if name not in taken and "/" not in name}
    taken.update(kept.values())
    names = [kept.get(n) or claim(variable.name) for n, variable in enumerate(variables)]
    arrays: dict[str, Any] = {}
    axes: dict[str, Any] = {}
    for name, (original, values, axis, labels, shared) in zip(names, variables, strict=True):
        own = [] if axis is None else [axis if shared else claim(f"{name}_{axis}")]
        dims = [*leading, *own, *(claim(f"{name}_dim_{k}") for k in range(len(own), values.ndim - len(leading)))]
        for dim, size in zip(dims, values.shape, strict=True):
            axes[dim] = np.array(labels) if dim in own else np.arange(size)
        arrays[name] = dims, values, {} if name == original else {"long_name": original}
    return arrays, axes
