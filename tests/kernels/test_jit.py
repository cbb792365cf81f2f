"""The disk cache of compiled functions: reuse, invalidation and failure modes."""

import os
import subprocess
import sys

import pytest

SOURCES = {
    "settings": "OFFSET = 1\n",
    "unrelated": "",
    "helper": """
from speakerid.kernels.jit import compiled
@compiled
def scale(value):
    return 10 * value
""",
    "main": """
import logging, sys
from speakerid.kernels.jit import compiled
from program import helper
from program.settings import OFFSET
logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message).9s")
sys.stderr.isatty = lambda: True
@compiled
def kernel(value):
    return helper.scale(value) + OFFSET
print(kernel(2))
""",
}


@pytest.fixture
def package(tmp_path):
    (directory := tmp_path / "program").mkdir()
    for name, source in SOURCES.items():
        (directory / f"{name}.py").write_text(source)
    return directory


def run_program(package, prelude="", **variables):
    """Run `package` in a new process, and return the words that it prints."""
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(package / "cache"),
        "PYTHONDONTWRITEBYTECODE": "1",  # Bytecode caching misses an edit within the same second.
        **variables,
    }
    command = [sys.executable, "-c", f"{prelude}\nimport program.unrelated, program.main"]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).split()


def test_cache_is_invalidated_only_by_a_changed_dependency(package):
    assert run_program(package) == ["Compiling", "21"]
    (package / "unrelated.py").write_text("CHANGED = True")
    assert run_program(package) == ["21"]
    (package / "helper.py").write_text(SOURCES["helper"].replace("10", "20"))
    assert run_program(package) == ["Compiling", "41"]
    (package / "settings.py").write_text("OFFSET = 2")
    assert run_program(package) == ["Compiling", "42"]


def test_upgrade_during_a_run_leaves_no_stale_code(package):
    upgrade = f"open(helper.__file__, 'w').write({SOURCES['helper'].replace('10', '20')!r})\n"
    (package / "main.py").write_text(SOURCES["main"].replace("print(", upgrade + "print("))
    assert [run_program(package)[-1], run_program(package)[-1]] == ["21", "41"]


def test_corrupt_cache_is_replaced(package):
    run_program(package)
    for path in package.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:40])
    assert run_program(package) == ["Compiling", "21"]
    assert run_program(package) == ["21"]


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME applies only to Linux")
def test_kernels_run_without_a_writable_cache_directory(package):
    # Unlike permissions, a file in the place of each directory also stops the superuser.
    (package / "cache").touch()
    (package / "__pycache__").touch()
    assert run_program(package, XDG_CACHE_HOME=str(package / "cache"))[-1] == "21"
    assert not list(package.rglob("*.nb?"))


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_kernels_run_when_the_cache_cannot_be_saved(package):
    prelude = "import numba, resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run_program(package, prelude)[-1] == "21"
    assert not list(package.rglob("*.nbc"))


def test_numba_disable_jit_affects_only_other_code(tmp_path):
    script = """
import numba
from speakerid.gmm import Mixture
print(Mixture([0.5, 0.5], [[0], [9]], [[1], [1]]).statistics([[0.0], [0.0], [9.0]]).counts)
print(numba.njit(function := lambda: 1) is function)
"""
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.splitlines() == ["[2. 1.]", "True"]
