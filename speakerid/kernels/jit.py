"""The `compiled` decorator: `numba.njit` with shared options and a dependency-aware disk cache.

numba invalidates a cached function only when the function's own source file changes, although the
machine code also contains helpers and constants from other files. numba names cache files after
the function, so `compiled` appends a digest of those dependencies to the name.
"""

import hashlib
import logging
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, wraps
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.extending import overload

numba_config: Any = numba.config  # Its attributes are created at run time.

_JIT_OPTIONS: Any = {
    "nogil": True,
    "forceinline": True,
    "error_model": "numpy",
    # Sums may be reassociated so that loops vectorize. Infinity and NaN keep their semantics.
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "no_cfunc_wrapper": True,
}
_CONSTANT_TYPES = int | float | str | tuple | np.generic | np.ndarray

_config_lock = threading.Lock()
log = logging.getLogger(__name__)


def compiled[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Compile `function` on its first call, release the GIL while it runs, and cache it on disk.

    Other compiled functions can call the result, which is then inlined into them. If no cache
    directory is writable, each process compiles the function again.
    """
    # Hash the sources at import: the files may be upgraded while the process is running.
    kernel = _Kernel(function, _hash_module(function.__module__))
    call = kernel.call_with_jit_enabled if numba_config.DISABLE_JIT else kernel.call

    @wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return call(*args, **kwargs)

    @overload(wrapper, jit_options=_JIT_OPTIONS, strict=False)
    def get_implementation(*args: Any, **kwargs: Any) -> Callable[Parameters, Result]:
        """Return the Python function that numba compiles for calls from other compiled code."""
        return function

    return wrapper


class _Kernel:
    """The entry point from Python to one compiled function."""

    def __init__(self, function: Any, dependency_digest: str) -> None:
        """Copy `function` under a name that ends in `dependency_digest`, the cache key."""
        self._function = FunctionType(
            function.__code__,
            function.__globals__,
            argdefs=function.__defaults__,
            closure=function.__closure__,
        )
        self._function.__qualname__ = f"{function.__qualname__}_{dependency_digest}"

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function. A corrupt or unwritable cache only causes recompilation."""
        try:
            try:
                return self._dispatcher(*args, **kwargs)
            except EOFError, pickle.UnpicklingError:
                dispatcher = numba.njit(self._function, cache=True, **_JIT_OPTIONS)
                dispatcher.recompile()  # Clears the cache index.
                self._dispatcher = dispatcher
                _log_compilation_notice()
                return dispatcher(*args, **kwargs)
        except OSError:
            self._dispatcher = numba.njit(self._function, **_JIT_OPTIONS)
            return self._dispatcher(*args, **kwargs)

    def call_with_jit_enabled(self, *args: Any, **kwargs: Any) -> Any:
        """Override `NUMBA_DISABLE_JIT` during the call: SIMD intrinsics cannot be interpreted."""
        with _config_lock:
            numba_config.DISABLE_JIT = False
            try:
                return self.call(*args, **kwargs)
            finally:
                numba_config.DISABLE_JIT = True

    @cached_property
    def _dispatcher(self) -> Any:
        """The numba dispatcher, with a disk cache if a cache directory is writable."""
        try:
            dispatcher = numba.njit(self._function, cache=True, **_JIT_OPTIONS)
        except RuntimeError:  # No cache directory is writable.
            return numba.njit(self._function, **_JIT_OPTIONS)
        cache_directory = Path(dispatcher.stats.cache_path or "")
        if not any(cache_directory.glob(f"*.{self._function.__qualname__}-*")):
            _log_compilation_notice()
        return dispatcher


@cache
def _hash_module(module_name: str) -> str:
    """Hash a module's source and constants, and those of its imports from the same package."""
    digest = hashlib.sha256()
    package_name = module_name.partition(".")[0]
    module_names = [module_name]
    for name in module_names:  # Grows during iteration: a breadth-first search of the imports.
        module = sys.modules[name]
        with suppress(AttributeError, OSError):  # An interactive session has no source file.
            digest.update(Path(module.__file__ or "").read_bytes())
        for global_name, value in list(vars(module).items()):
            if global_name.startswith("__"):
                continue
            if isinstance(value, _CONSTANT_TYPES):
                digest.update(_serialize_constant(value))
                continue
            defining_module = _get_module_name(value)
            is_same_package = defining_module.partition(".")[0] == package_name
            if is_same_package and defining_module not in module_names:
                module_names.append(defining_module)
    return digest.hexdigest()[:12]


def _get_module_name(value: object) -> str:
    """Return the module that is `value` or defines it, or "" for packages and other objects."""
    if isinstance(value, ModuleType):
        # A package's attributes depend on which of its submodules have been imported.
        return "" if hasattr(value, "__path__") else value.__name__
    return value.__module__ if isinstance(value, FunctionType | type) else ""


def _serialize_constant(value: object) -> bytes:
    """Return bytes that identify a global which numba would freeze into the machine code."""
    if isinstance(value, tuple):
        return b",".join(map(_serialize_constant, value))
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return repr(value).encode() if isinstance(value, _CONSTANT_TYPES) else b""


@cache
def _log_compilation_notice() -> None:
    """Explain the delay of the first run, once per process and only on a terminal."""
    if sys.stderr and sys.stderr.isatty():
        log.info("Compiling kernels for this CPU. Later runs load them from the cache.")
