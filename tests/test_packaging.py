"""What the wheel holds, and what importing it costs."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def python(code, folder):
    run = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_the_wheel_holds_the_whole_typed_package_and_nothing_else(tmp_path):
    # A copy, so that the build neither litters the checkout nor picks up an earlier build's files.
    source = tmp_path / "source"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info", "*venv*"),
    )
    python("from setuptools.build_meta import build_wheel; build_wheel('..')", source)

    (wheel,) = tmp_path.glob("bayesmeta-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(source).as_posix() for path in source.glob("bayesmeta/**/*.py")}
    assert shipped == modules | {"bayesmeta/py.typed"}
    assert {(Path(name).parent / "__init__.py").as_posix() for name in modules} <= shipped


def test_importing_loads_no_heavy_library_and_nothing_that_is_not_shipped():
    loaded = python("import sys, bayesmeta; print(*sys.modules)", ROOT).split()
    unwanted = {"pandas", "scipy", "matplotlib", "arviz", "xarray", "models", "inference", "benchmarks"}
    assert "bayesmeta" in loaded
    assert not unwanted & set(loaded)


def test_gradient_descent_converges_and_leaves_the_process_alone():
    code = """if True:
        import os, sys, warnings, torch
        from bayesmeta.core.optimiser import descent
        before = list(warnings.filters), dict(os.environ)
        step = descent([x := torch.zeros(2, requires_grad=True)])
        for _ in range(300):
            step((x - 3).square().sum(), 0.1)
        print(*x.round(decimals=3).tolist(), before == (warnings.filters, os.environ), "torch._dynamo" in sys.modules)
    """
    assert python(code, ROOT).split() == ["3.0", "3.0", "True", "False"]
