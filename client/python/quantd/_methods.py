"""How codes are chosen: a call's method, as a message and the input that goes with it."""

from typing import Any, NamedTuple

from quantd._arrays import Array, Buffer
from quantd._errors import InvalidArgumentError
from quantd._schema import Message, message_class, tensor_info


class Method(NamedTuple):
    """`message` is None for "nearest", which every server takes for granted."""

    message: Message | None
    inputs: dict[str, Buffer]


NEAREST = Method(None, {})


def method_of(name: str, gpu: Any, **options: Array | int | bool | None) -> Method:
    """Options are named as the message's fields are. The server checks their values."""
    given = {key: value for key, value in options.items() if value is not None}
    if name == "nearest" and not given:
        return NEAREST
    message = message_class("Method")()
    kinds = message.DESCRIPTOR.fields_by_name
    if name not in kinds:
        raise InvalidArgumentError(f"unknown method {name!r}; the methods are {', '.join(kinds)}")
    parameters = getattr(message, name)
    parameters.SetInParent()
    fields, inputs = parameters.DESCRIPTOR.fields_by_name, {}
    for key, value in given.items():
        if key not in fields:
            takers = [
                kind.name for kind in kinds.values() if key in kind.message_type.fields_by_name
            ]
            raise InvalidArgumentError(f"{key} is for the method {' or '.join(takers)}, not {name}")
        if fields[key].message_type is None:
            try:
                setattr(parameters, key, value)
            except (TypeError, ValueError) as error:
                raise InvalidArgumentError(f"{key} is {value!r}: {error}") from None
        else:
            # The server checks importance on the host.
            buffer = inputs[key] = Buffer.of(value, key, None if key == "importance" else gpu)
            getattr(parameters, key).CopyFrom(tensor_info(buffer.dtype, buffer.shape))
    return Method(message, inputs)
