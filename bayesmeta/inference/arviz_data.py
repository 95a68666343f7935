"""The one constructor of ArviZ data, whose own `from_dict` means different things in 0.23 and 1.x."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_WITHOUT_DRAWS = ("observed_data", "constant_data")


def inference_data(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """An `InferenceData` under ArviZ 0.x, and a `DataTree` under 1.x.

    Arrays start with a chain and a draw dimension, except in observed and constant data. `dims` names the
    dimensions that follow; others are called `<variable>_dim_<k>`. `attrs` go on the whole and on each group.
    """
    import arviz as az
    import xarray as xr

    dims, coords, attrs = dims or {}, coords or {}, dict(attrs or {})
    datasets = {}
    for group, arrays in groups.items():
        leading = [] if group in _WITHOUT_DRAWS else ["chain", "draw"]
        variables, axes = {}, {}
        for name, values in arrays.items():
            values, named = np.asarray(values), list(dims.get(name, ()))
            named += [f"{name}_dim_{k}" for k in range(len(named), values.ndim - len(leading))]
            variables[name] = (leading + named, values)
            for axis, size in zip(leading + named, values.shape, strict=True):
                axes[axis] = coords[axis] if axis in coords else np.arange(size)
        if variables:
            datasets[group] = xr.Dataset(variables, axes, attrs)
    if az.__version__.startswith("0."):
        return az.InferenceData(attrs=attrs, **datasets)
    tree = xr.DataTree.from_dict(datasets)
    tree.attrs.update(attrs)
    return tree
