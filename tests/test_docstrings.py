"""The docstrings of the public names, and their examples."""

import doctest
import inspect
import pkgutil
from importlib import import_module

import matplotlib
import pytest
from matplotlib import pyplot

import bayesview as bv

matplotlib.use("Agg")

PUBLIC_MODULES = bv, bv.models, bv.similarity, bv.appearance, bv.structure, bv.studies, bv.plots
MODULES = [
    import_module(info.name)
    for info in pkgutil.walk_packages(bv.__path__, "bayesview.")
    if info.name != "bayesview.__main__"
]


@pytest.mark.parametrize(
    "module",
    [module for module in MODULES if ">>>" in inspect.getsource(module)],
    ids=lambda module: module.__name__,
)
def test_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(module, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    pyplot.close("all")
    assert result.attempted > 0
    assert result.failed == 0


def test_every_public_name_has_an_example():
    members = {name: getattr(module, name) for module in PUBLIC_MODULES for name in module.__all__}
    undocumented = [
        name
        for name, member in members.items()
        if not inspect.ismodule(member) and ">>>" not in member.__doc__
    ]
    assert undocumented == []
