import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "speakerid"
# A package may import only from the layers before its own.
LAYERS = [
    "errors kernels",
    "cache files parallel",
    "data gmm",
    "timelines",
    "evaluation formats",
    "features",
    "augmentation checking streams",
    "scoring",
    "calibration",
    "diarization live",
    "system",
    "speakers training",
    "archive experiments server",
    "demo",
    "cli",
    "__main__",
]
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def iter_imports(module):
    """Yield the package's modules that `module` imports, including inside functions."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            for alias in node.names:
                parent = getattr(node, "module", None) or ""
                full_name = f"{parent}.{alias.name}".strip(".")
                names = (
                    n.removeprefix("speakerid.") for n in (full_name, parent) if "speakerid." in n
                )
                yield from [name for name in names if name in MODULES][:1]


def test_imports_run_one_way():
    for module in MODULES:
        for imported in iter_imports(module):
            source, target = module.split(".")[0], imported.split(".")[0]
            is_allowed = source == target or LAYER_INDICES[target] < LAYER_INDICES[source]
            assert is_allowed, f"{module} imports {imported}"


def test_imports_have_no_cycle():
    order = TopologicalSorter(
        {module: set(iter_imports(module)) for module in MODULES}
    ).static_order()
    assert set(order) == set(MODULES)


def test_gmm_imports_no_audio_or_file_modules():
    used = {name.split(".")[0] for m in MODULES if m.startswith("gmm") for name in iter_imports(m)}
    assert used == {"errors", "gmm", "kernels", "parallel"}


def test_compare_imports_no_large_library(speaker_corpus):
    script = """
import sys
import speakerid.cli, speakerid.speakers
speakerid.load().compare(*sys.argv[1:])
print(*{"av", "dask", "librosa", "matplotlib", "polars", "sklearn"} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, *sorted(speaker_corpus.rglob("*.wav"))[:2]]
    assert subprocess.check_output(command, text=True).split() == []
