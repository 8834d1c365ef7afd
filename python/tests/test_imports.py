"""The layout of the package: imports run one way, and the names that pickles refer to stay where they are."""

import ast
import graphlib
import pickle

import pytest
from support import ROOT


def import_graph(package):
    """Maps each module of the package to the modules of the package that it imports, wherever the import stands."""
    files = {}
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.pyi")]):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        files[name.removesuffix(".__init__")] = path
    graph = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name].update(alias.name for alias in node.names if alias.name in files)
            elif isinstance(node, ast.ImportFrom):
                parents = path.relative_to(package.parent).parts[: -node.level] if node.level else ()
                source = ".".join(filter(None, [*parents, node.module]))
                for alias in node.names:
                    # `from a import b` depends on the module `a.b` if there is one, and otherwise on `a`.
                    submodule = f"{source}.{alias.name}"
                    graph[name].update({submodule if submodule in files else source} & files.keys())
    return graph


def find_cycle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_no_modules_import_each_other_in_a_cycle():
    graph = import_graph(ROOT / "python/paramesh")
    assert "paramesh._job" in graph["paramesh"]
    cycle = find_cycle(graph)
    assert cycle is None, cycle


@pytest.mark.parametrize(
    "source",
    [
        "import package.first",
        "from package import first",
        "from package import name",
        "from package.first import name",
        "from . import first",
        "from .first import name",
        "if TYPE_CHECKING:\n    from package.first import name",
        "def function():\n    import package.first",
    ],
)
def test_a_cycle_is_found_however_the_import_is_written(tmp_path, source):
    package = tmp_path / "package"
    package.mkdir()
    (package / "__init__.py").write_text("from package.first import name")
    (package / "first.py").write_text("from package.second import name")
    (package / "second.py").write_text("import os")
    assert find_cycle(import_graph(package)) is None
    (package / "second.py").write_text(source)
    assert "package.first imports package.second" in find_cycle(import_graph(package))


def test_the_forward_hook_in_a_pickled_model_still_loads():
    torch = pytest.importorskip("torch")
    # `torch.save(model)` stores this call for each dense layer that an optimizer of `paramesh.torch` owns.
    hook = pickle.loads(b"cparamesh.torch._steps\nSettle\n)R.")
    layer = torch.nn.Identity()
    layer.register_forward_pre_hook(hook)
    assert layer(torch.ones(1)).item() == 1
