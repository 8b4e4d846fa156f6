"""Tests that no module imports itself, directly or through other modules.

The contracts in pyproject.toml cover the direction of imports between packages.
"""

import graphlib

import grimp
import pytest


def find_import_cycle(package_name):
    """Return the modules of one import cycle in `package_name`, or an empty list."""
    graph = grimp.build_graph(package_name, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_segue_has_no_import_cycle():
    assert find_import_cycle("segue") == []


@pytest.mark.parametrize(
    "enclosing_statement", ["def load():", "from typing import TYPE_CHECKING\nif TYPE_CHECKING:"]
)
def test_cycle_through_deferred_import_is_detected(tmp_path, monkeypatch, enclosing_statement):
    (package := tmp_path / "cyclic").mkdir()
    (package / "__init__.py").write_text("import cyclic.child\n")
    (package / "child.py").write_text(f"{enclosing_statement}\n    import cyclic\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert set(find_import_cycle("cyclic")) == {"cyclic", "cyclic.child"}
