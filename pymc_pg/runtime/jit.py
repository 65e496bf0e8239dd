"""Compilation. Machine code depends on the source of the package alone, so one disk cache serves every model."""

import ctypes
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, update_wrapper
from pathlib import Path
from typing import Any, ClassVar, cast, get_type_hints

import llvmlite.binding
import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from pymc_pg.runtime.abi import Binding, to_numba_type

# Sums may be reordered, so that they vectorize. The flags that assume away NaN and infinity stay off, because
# both signal an impossible state. Without numba's runtime, an allocation is a compile error.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}, "_nrt": False}
_PACKAGE_PARENT = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^from (pymc_pg[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


class CompiledFunction:
    """A C function with the signature of its annotations, compiled or loaded from disk on first use.

    Python calls it without the GIL. Other compiled functions call it by symbol, so it is compiled only once.
    It must not raise: it reports a failure in its result.
    """

    instances: ClassVar[list[CompiledFunction]] = []

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self.py_func, self._name = function, function.__qualname__
        self._symbol = f"{function.__module__}.{self._name}"
        self._digest = _hash_sources(Path(function.__code__.co_filename))
        self.instances.append(self)

    @cached_property
    def _annotations(self) -> tuple[list[Any], Any]:
        *parameters, result = get_type_hints(self.py_func, include_extras=True).values()
        return parameters, result

    @cached_property
    def _numba_type_(self) -> Any:
        parameters, result = self._annotations
        return numba.types.ExternalFunction(self._symbol, to_numba_type(result)(*map(to_numba_type, parameters)))

    @cached_property
    def _cfunc(self) -> CFunc:
        signature = self._numba_type_.sig
        cfunc = CFunc(self.py_func, (signature.args, signature.return_type), {}, {"nopython": True, **_OPTIONS})
        with suppress(RuntimeError):  # no cache directory is writable, so each process compiles
            cfunc._cache = _VersionedCache(self.py_func, self._digest)
        return cfunc

    @cached_property
    @global_compiler_lock
    def address(self) -> int:
        """The entry point in this process."""
        if self._cfunc.address is None:
            for callee in _find_callees(self.py_func):
                llvmlite.binding.add_symbol(callee._symbol, callee.address)
            self._cfunc.compile()
        return self._cfunc.address

    def is_cached(self) -> bool:
        """Whether `address` would load machine code from disk, and compile nothing."""
        disk_cache = self._cfunc._cache
        is_stored = isinstance(disk_cache, _VersionedCache) and bool(disk_cache._cache_file._load_index())
        return is_stored and all(callee.is_cached() for callee in _find_callees(self.py_func))

    @cached_property
    def _c_function(self) -> tuple[list[Binding], Any]:
        parameters, result = self._annotations
        bindings = list(map(Binding, parameters))
        # LLVM passes a span as two scalars.
        ctypes_by_parameter = [(ctypes.c_void_p, ctypes.c_int64) if b.is_span else (b.ctype,) for b in bindings]
        result_ctype = None if result is type(None) else Binding(result).ctype
        return bindings, ctypes.CFUNCTYPE(result_ctype, *sum(ctypes_by_parameter, ()))(self.address)

    def __call__(self, *arguments: Any) -> Any:
        bindings, c_function = self._c_function
        words: list[Any] = []
        for binding, argument in zip(bindings, arguments, strict=True):
            if binding.is_span:
                words += binding.get_span(argument)
            else:
                words.append(argument if binding.is_scalar else argument.address)
        return c_function(*words)

    def __reduce__(self) -> str:
        return self._name


class _VersionedCache(FunctionCache):
    """numba's own key covers one file, and would keep stale code that was inlined from another."""

    def __init__(self, function: Callable[..., Any], digest: str) -> None:
        super().__init__(function)
        self._cache_file = IndexDataCacheFile(self._cache_path, f"{self._impl.filename_base}-{digest}", digest)


@cache
def _read_source(path: Path) -> tuple[bytes, list[Path]]:
    """Return the hash of a source file, and the files of this package that it imports."""
    source = path.read_bytes()
    imported: list[Path] = []
    for module, names in _IMPORT.findall(source):
        base = _PACKAGE_PARENT.joinpath(*module.decode().split("."))
        if base.is_dir():
            candidates = (base / f"{name}.py" for name in ["__init__", *re.findall(r"\w+", names.decode())])
            imported += filter(Path.exists, candidates)
        else:
            imported.append(base.with_suffix(".py"))
    return hashlib.sha256(source).digest(), imported


@cache
def _hash_sources(path: Path) -> str:
    """Hash a source file together with all that it imports from this package, directly or not."""
    hashes, pending = {}, [path]
    while pending:
        if (source := pending.pop()) not in hashes:
            hashes[source], imported = _read_source(source)
            pending += imported
    return hashlib.sha256(b"".join(sorted(hashes.values()))).hexdigest()[:16]


def _find_callees(function: Any) -> Iterator[CompiledFunction]:
    """Yield the compiled functions that `function` names as globals, itself or in the functions that it inlines."""
    for name in function.__code__.co_names:
        callee = function.__globals__.get(name)
        if isinstance(callee, CompiledFunction):
            if callee.py_func is not function:
                yield callee
        elif isinstance(callee, numba.core.dispatcher.Dispatcher) and callee.py_func is not function:
            yield from _find_callees(callee.py_func)


def link_functions(*functions: Any) -> list[int]:
    """Compile or load `functions` now, and return their addresses."""
    return [function.address for function in functions]


def load_cached_functions() -> None:
    """Load every function that has been imported and whose machine code is on disk."""
    link_functions(*filter(CompiledFunction.is_cached, CompiledFunction.instances))


def compile_cached[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a module-level function a `CompiledFunction`. Compiled callers must import it by its own name."""
    return cast(Function, CompiledFunction(function))


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function into each compiled caller. Python cannot call it."""
    return numba.njit(**_OPTIONS, no_cfunc_wrapper=True, no_cpython_wrapper=True, forceinline=True)(function)


def embed_constant(build: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
    """Return a function by which compiled code reads the table that `build` makes.

    The table lives in the cached machine code, so `build` runs only during compilation. It must be contiguous and
    under 1 MB: otherwise numba refers to it by address, and cannot cache the caller.
    """
    build_once = cache(build)

    @intrinsic
    def get_table(typing_context: Any) -> Any:
        array_type = numba.typeof(build_once()).copy(readonly=True)

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return context.make_constant_array(builder, array_type, build_once())

        return array_type(), generate_code

    return get_table
