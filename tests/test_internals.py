"""Each private name of torch and Pyro still does what the package takes it to do."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

from bayesmeta.core import internals


def test_trees():
    tree = {"a": (torch.ones(()), 2)}
    leaves, structure = internals.tree_flatten(tree)
    assert leaves == internals.tree_leaves(tree) == [1, 2] and internals.tree_unflatten(leaves, structure) == tree
    assert internals.tree_map(lambda leaf: -leaf, tree) == {"a": (-1, -2)}
    assert internals.tree_map_only(torch.Tensor, lambda leaf: -leaf, tree) == {"a": (-1, 2)}


def test_tensors_inside_vmap():
    table = torch.ones(2, 3)

    def look(column):
        assert internals.is_wrapped(column) and internals.is_batched(column) and not internals.is_batched(table)
        assert internals.unwrap(column).shape == (2, 3) and internals.batch_dim(column) == 1
        assert internals.level_of(column) == internals.current_level() == 1
        with internals.outside_vmap():
            assert internals.current_level() is None
        return column

    torch.func.vmap(look, 1)(table)


def test_function_modes():
    with BaseTorchFunctionMode() as mode:
        assert internals.count_modes() == 1 and internals.pop_mode() is mode and internals.count_modes() == 0
        internals.push_mode(mode)
    with torch.device("meta"), internals.modes_disabled():
        assert torch.ones(1).is_cpu


def test_dispatch_mode():
    seen = []

    class Noting(internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(internals.takes_generator(func))
            return func(*args, **(kwargs or {}))

    with Noting():
        torch.empty(2).bernoulli_(0.5)
    assert seen == [False, True]


def test_autocast():
    with torch.autocast("cpu"):
        assert internals.autocast_enabled()
        with internals.autocast_disabled():
            assert not internals.autocast_enabled() and (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


def test_functions_and_versions():
    assert torch.linspace in internals.CONSTRUCTORS and torch.exp not in internals.CONSTRUCTORS
    shapes, stream = torch.ones(3), torch.Generator()
    assert (internals.standard_gamma(shapes, generator=stream) > 0).all()
    assert internals.sample_dirichlet(shapes, generator=stream).sum() == pytest.approx(1)
    assert internals.version(shapes) + 1 == internals.version(shapes.add_(1))


def test_sobol():
    ours = internals.scrambled_sobol(3, 0).draw(4, dtype=torch.float64)
    theirs = torch.quasirandom.SobolEngine(3, scramble=True, seed=0).draw(4, dtype=torch.float64)
    assert torch.allclose(ours, theirs) and not (ours * 2**30 % 1).any() and not torch.equal(ours[0], theirs[0])


def test_pyro_state():
    with pyro.poutine.trace() as handler, pyro.plate("rows", 2) as _:
        assert internals.HANDLER_STACK[0] is handler and vars(internals.DIM_ALLOCATOR) == {"_stack": ["rows"]}
        pyro.deterministic("fixed", pyro.sample("drawn", dist.Normal(0.0, 1.0)), 0)
    assert [name for name, msg in handler.trace.nodes.items() if internals.is_site(msg)] == ["drawn"]
    assert getattr(dist.Normal(0.0, 1.0, validate_args=False), internals.VALIDATION) is False


def test_param_store():
    store = pyro.get_param_store()
    with store.scope():
        pyro.param("w", torch.ones(()), dist.constraints.positive)
        assert internals.stored_params(store) == {"w": (0, dist.constraints.positive)}
        assert internals.tables_of(store) == vars(store)
