"""The messages of quantd.v1, and SPECs.

The classes are built from the compiled schema, in a pool of their own. Generated code would tie
the package to one release of protobuf, and clash with a program's own stubs for the service.
"""

import importlib.resources
import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from quantd._errors import InvalidArgumentError

Message = Any

_POOL = descriptor_pool.DescriptorPool()
# All of them, since protobuf 4 crashes on a field whose class has been garbage collected.
_CLASSES: dict[str, Any] = {}
for _file in descriptor_pb2.FileDescriptorSet.FromString(
    importlib.resources.files("quantd").joinpath("schema.binpb").read_bytes()
).file:
    _POOL.Add(_file)
    for _name, _type in _POOL.FindFileByName(_file.name).message_types_by_name.items():
        _CLASSES[_name] = message_factory.GetMessageClass(_type)


def message_class(name: str) -> Any:
    return _CLASSES[name]


def _enum_numbers(enum: Any) -> dict[str, int]:
    """By their names in a SPEC: without the prefix that they share with 0, "not set"."""
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return {
        value.name.removeprefix(prefix).lower(): value.number
        for value in enum.values
        if value.number
    }


DTYPE_NUMBERS = _enum_numbers(_POOL.FindEnumTypeByName("quantd.v1.DataType"))
ACTIVATIONS = _enum_numbers(_POOL.FindEnumTypeByName("quantd.v1.Activation"))
DTYPE_NAMES = {number: name for name, number in DTYPE_NUMBERS.items()}


def _choose(choices: dict[str, Any], text: str) -> Any:
    if text not in choices:
        raise ValueError(f"'{text}' is not one of {', '.join(choices)}")
    return choices[text]


def _set_parameter(parameters: Message, field: Any, text: str) -> None:
    if field.enum_type is not None:
        setattr(parameters, field.name, _choose(_enum_numbers(field.enum_type), text))
    elif field.type == field.TYPE_BOOL:
        truths = {"true": True, "false": False, "1": True, "0": False}
        setattr(parameters, field.name, _choose(truths, text))
    elif hasattr(values := getattr(parameters, field.name), "extend"):
        values.extend(map(float, filter(None, text.split(";"))))
    else:
        setattr(
            parameters, field.name, int(text) if field.type == field.TYPE_INT32 else float(text)
        )


def parse_spec(spec: str) -> Message:
    """A SPEC as a Scheme. Its names are the message's; the server checks the values."""
    name, _, rest = re.sub(r"\s*([:,=;])\s*", r"\1", spec.strip().lower()).partition(":")
    scheme = message_class("Scheme")()
    if name not in scheme.DESCRIPTOR.fields_by_name:
        known = ", ".join(scheme.DESCRIPTOR.fields_by_name)
        raise InvalidArgumentError(f"unknown scheme '{name}'; the schemes are {known}")
    parameters = getattr(scheme, name)
    parameters.SetInParent()
    fields = parameters.DESCRIPTOR.fields_by_name
    seen = set()
    for item in filter(None, rest.split(",")):
        key, equals, text = item.partition("=")
        if not equals:
            raise InvalidArgumentError(f"{name}: expected name=value, not '{item}'")
        if key not in fields:
            raise InvalidArgumentError(
                f"{name} has no parameter '{key}'; it takes {', '.join(fields) or 'none'}"
            )
        if key in seen:
            raise InvalidArgumentError(f"{name}: {key} is given twice")
        seen.add(key)
        try:
            _set_parameter(parameters, fields[key], text)
        except ValueError as error:
            raise InvalidArgumentError(f"{name}: {key}: {error}") from None
    return scheme


def dtype_number(dtype: str) -> int:
    if dtype not in DTYPE_NUMBERS:
        raise InvalidArgumentError(f"dtype '{dtype}' is not one of {', '.join(DTYPE_NUMBERS)}")
    return DTYPE_NUMBERS[dtype]


def tensor_info(dtype: str, shape: tuple[int, ...]) -> Message:
    return message_class("TensorInfo")(dtype=dtype_number(dtype), shape=shape)


def quantized_info(spec: str, dtype: str, shape: tuple[int, ...]) -> Message:
    return message_class("QuantizedInfo")(scheme=parse_spec(spec), tensor=tensor_info(dtype, shape))
