"""The memory layout that Python and compiled functions share, derived from type annotations.

==========================  ===============================================================================
Annotation                  In compiled code
==========================  ===============================================================================
`int`, `float`, `bool`      A scalar. A `bool` is stored as an int64.
`Floats`, `Indices`, ...    A span: a pointer and a length. It has `len`, indexing and slicing, with no bounds
                            check and no negative indices. An array of any shape appears flattened in C order,
                            and integer elements are read as int64.
A subclass of `Struct`      A pointer to its fields. `Any` stands for any struct.
`Sequence[SomeStruct]`      A span of such pointers.
`Callable[[...], ...]`      The address of a compiled function; null for None.
==========================  ===============================================================================

Nothing is reference-counted in compiled code: the Python object keeps its arrays and nested structs alive.
"""

import ctypes
import operator
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Self, dataclass_transform, get_args, get_origin, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin, lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import models, register_model
from numpy.typing import NDArray

Floats = Annotated[NDArray[np.float64], np.dtype(np.float64)]
Indices = Annotated[NDArray[Any], np.dtype(np.uint32)]
Int64s = Annotated[NDArray[Any], np.dtype(np.int64)]

_SCALARS = {
    int: (types.int64, ctypes.c_int64),
    float: (types.float64, ctypes.c_double),
    bool: (types.int64, ctypes.c_int64),
}


class _SpanMemory(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("length", ctypes.c_int64))


class Binding:
    """How a value with one annotation is represented in numba and in ctypes."""

    def __init__(self, annotation: Any) -> None:
        self.annotation, origin = annotation, get_origin(annotation)
        self.is_scalar = annotation in _SCALARS
        self.is_span = origin in (Annotated, Sequence)
        self.dtype = get_args(annotation)[1] if origin is Annotated else None
        self.ctype: Any = _SpanMemory if self.is_span else _SCALARS.get(annotation, (None, ctypes.c_void_p))[1]

    def get_span(self, array: np.ndarray) -> tuple[int, int]:
        """Return the address and the size of `array`. It is never copied, since it may be an output."""
        if array.dtype != self.dtype or not array.flags.c_contiguous:
            raise TypeError(f"Expected a C-contiguous {self.dtype} array, but got {array.dtype} {array.strides}.")
        return array.ctypes.data, array.size


@cache
def to_numba_type(annotation: Any) -> types.Type:
    """Return the type that compiled code sees for `annotation`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, ForwardRef):  # a struct that mentions itself
        return to_numba_type(annotation.evaluate())
    if annotation in (None, type(None)):
        return types.void
    if annotation in _SCALARS:
        return _SCALARS[annotation][0]
    if origin is Annotated:
        return SpanType(numba.from_dtype(arguments[1]))
    if origin is Sequence:
        return SpanType(to_numba_type(arguments[0]))
    if origin is Callable:
        return types.ExternalFunctionPointer(to_numba_type(arguments[1])(*map(to_numba_type, arguments[0])), None)
    if type(None) in arguments:
        return to_numba_type(arguments[0])
    return StructType(Struct if annotation is Any else annotation)


def _build_layout(struct: type) -> tuple[dict[str, Binding], Any]:
    """Return the fields of a subclass of `Struct`, those of its bases first, and its ctypes structure."""
    hints = get_type_hints(struct, include_extras=True, format=Format.FORWARDREF)
    fields = {name: Binding(hint) for name, hint in hints.items() if get_origin(hint) is not ClassVar}
    memory = type(struct.__name__, (ctypes.Structure,), {"_fields_": [(n, f.ctype) for n, f in fields.items()]})
    return fields, memory


@dataclass_transform(kw_only_default=True)
class Struct:
    """A record whose annotated fields compiled code can read, and whose scalar fields it can write.

    Fields are given by keyword, or take their class-level default. A subclass extends the layout of its base, so
    it can be passed wherever the base is expected. Pickling keeps the public attributes, and links functions again.
    """

    address: ClassVar[int]  # of an instance's memory
    _fields: ClassVar[dict[str, Binding]]
    _memory_type: ClassVar[Any]
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        cls._fields, cls._memory_type = _build_layout(cls)
        own_defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
        cls._defaults = cls._defaults | own_defaults
        for name, field in cls._fields.items():
            if field.is_scalar:
                setattr(cls, name, property(operator.attrgetter(f"_memory.{name}")))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        memory = vars(self)["_memory"] = cls._memory_type()
        vars(self)["address"] = ctypes.addressof(memory)
        return self

    def __init__(self, **values: Any) -> None:
        values = self._defaults | values
        if values.keys() != self._fields.keys():
            raise TypeError(f"{type(self).__name__} lacks or has no fields {values.keys() ^ self._fields.keys()}.")
        self.__setstate__(values)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes, field = vars(self), self._fields.get(name)
        if field is None or not field.is_scalar:
            attributes[name] = value
        if field is None:
            return
        if field.dtype is not None:
            value = field.get_span(value)
        elif field.is_span:
            pointers = attributes[f"_{name}_pointers"] = (ctypes.c_void_p * len(value))(*(s.address for s in value))
            value = ctypes.addressof(pointers), len(pointers)
        elif not field.is_scalar and value is not None:
            value = value.address
        setattr(attributes["_memory"], name, value)

    def __getstate__(self) -> dict[str, Any]:
        names = [*self._fields, *(name for name in vars(self) if name[0] != "_" and name != "address")]
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self.__setattr__(name, value)

    def replace(self, **values: Any) -> Self:
        """Return a shallow copy with other `values` in some fields."""
        copy = self.__new__(type(self))
        copy.__setstate__(self.__getstate__() | values)
        return copy


class StructType(types.Type):
    def __init__(self, struct: type[Struct]) -> None:
        self.struct = struct
        super().__init__(f"{struct.__module__}.{struct.__qualname__}")

    def can_convert_to(self, typing_context: Any, other: types.Type) -> Any:
        is_base = isinstance(other, StructType) and issubclass(self.struct, other.struct)
        return numba.core.typeconv.Conversion.safe if is_base else None


class SpanType(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"span({dtype})")

    @property
    def element_type(self) -> types.Type:
        """int64 for any integer, because numba's arithmetic on mixed signs gives floats."""
        return types.int64 if isinstance(self.dtype, types.Integer) else self.dtype


register_model(StructType)(models.OpaqueModel)


@register_model(SpanType)
class _SpanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, span: SpanType) -> None:
        data = manager.lookup(span.dtype).get_data_type().as_pointer()
        super().__init__(manager, span, ir.LiteralStructType([data, ir.IntType(64)]))


@infer_getattr
class _StructAttributes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> types.Type | None:
        field = struct.struct._fields.get(name)
        return field and to_numba_type(field.annotation)


def _locate_field(context: Any, builder: Any, struct: StructType, pointer: Any, name: str) -> tuple[Any, Any]:
    """Return the type of a field, and a pointer to it."""
    fields, memory = struct.struct._fields, struct.struct._memory_type
    field_type = to_numba_type(fields[name].annotation)
    location = builder.gep(pointer, [ir.IntType(64)(getattr(memory, name).offset)], inbounds=True)
    return field_type, builder.bitcast(location, context.get_data_type(field_type).as_pointer())


@lower_getattr_generic(StructType)
def _load_field(context: Any, builder: Any, struct: StructType, pointer: Any, name: str) -> Any:
    field_type, location = _locate_field(context, builder, struct, pointer, name)
    if isinstance(field_type, types.Number):
        return context.unpack_value(builder, field_type, location)
    value = builder.load(location)
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that it is hoisted out of loops
    return value


@lower_setattr_generic(StructType)
def _store_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    field_type, location = _locate_field(context, builder, signature.args[0], arguments[0], name)
    if not isinstance(field_type, types.Number):
        raise TypeError(f"Compiled code can write only scalar fields, and {name} is {field_type}.")
    context.pack_value(
        builder, field_type, context.cast(builder, arguments[1], signature.args[1], field_type), location
    )


@numba.extending.lower_cast(StructType, StructType)
def _cast_to_base(context: Any, builder: Any, source: StructType, target: StructType, pointer: Any) -> Any:
    return pointer


@infer_global(len)
class _SpanLength(AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        return types.int64(*arguments) if isinstance(arguments[0], SpanType) else None


@infer_global(operator.getitem)
class _SpanGetItem(AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        span, index = arguments
        if not isinstance(span, SpanType):
            return None
        if isinstance(index, types.SliceType):
            return span(span, types.slice2_type)
        return span.element_type(span, types.int64) if isinstance(index, types.Integer) else None


@infer_global(operator.setitem)
class _SpanSetItem(AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        span, index, _ = arguments
        is_element = isinstance(span, SpanType) and isinstance(index, types.Integer)
        return types.void(span, types.int64, span.dtype) if is_element else None


def _locate_element(builder: Any, span: Any, index: Any) -> Any:
    return builder.gep(builder.extract_value(span, 0), [index], inbounds=True)


@lower_builtin(len, SpanType)
def _get_length(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_value(arguments[0], 1)


@lower_builtin(operator.getitem, SpanType, types.Integer)
def _load_element(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    span = signature.args[0]
    value = context.unpack_value(builder, span.dtype, _locate_element(builder, *arguments))
    return context.cast(builder, value, span.dtype, span.element_type)


@lower_builtin(operator.getitem, SpanType, types.SliceType)
def _slice_span(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The stop is clipped to the length, and the start must not exceed the stop."""
    span, bounds = arguments[0], cgutils.create_struct_proxy(signature.args[1])(context, builder, arguments[1])
    length = builder.extract_value(span, 1)
    stop = builder.select(builder.icmp_signed("<", bounds.stop, length), bounds.stop, length)
    span = builder.insert_value(span, _locate_element(builder, span, bounds.start), 0)
    return builder.insert_value(span, builder.sub(stop, bounds.start), 1)


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
def _store_element(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    context.pack_value(builder, signature.args[0].dtype, arguments[2], _locate_element(builder, *arguments[:2]))


@numba.extending.intrinsic(prefer_literal=True)
def reserve_floats(typing_context: Any, length: Any) -> Any:
    """Return a span of a constant `length` on the stack of the compiled caller."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = cgutils.alloca_once(builder, ir.DoubleType(), size=length.literal_value)
        return cgutils.make_anonymous_struct(builder, [data, ir.IntType(64)(length.literal_value)])

    return to_numba_type(Floats)(length), generate_code
