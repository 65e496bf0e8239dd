"""Sequentially consistent operations on one element of an int64 span, for compiled code on several threads."""

from typing import Any

from numba import types
from numba.extending import intrinsic


def _locate_element(builder: Any, span: Any, index: Any) -> Any:
    return builder.gep(builder.extract_value(span, 0), [index])


@intrinsic
def load_atomic(typing_context: Any, span: Any, index: Any) -> Any:
    """Return `span[index]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_locate_element(builder, *arguments), "seq_cst", 8)

    return types.int64(span, types.int64), generate_code


@intrinsic
def add_atomic(typing_context: Any, span: Any, index: Any, increment: Any) -> Any:
    """Add `increment` to `span[index]`, and return the previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _locate_element(builder, *arguments[:2]), arguments[2], "seq_cst")

    return types.int64(span, types.int64, types.int64), generate_code


@intrinsic
def store_atomic(typing_context: Any, span: Any, index: Any, value: Any) -> Any:
    """Write `value` to `span[index]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(arguments[2], _locate_element(builder, *arguments[:2]), "seq_cst", 8)
        return context.get_dummy_value()

    return types.void(span, types.int64, types.int64), generate_code
