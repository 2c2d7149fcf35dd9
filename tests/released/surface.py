"""Lists what operators and scripts depend on, a line for each: metrics, flags, values and RPCs.

A release's list is kept in surface.txt, and every later release must have all of its lines.
To print a built checkout's: python -m surface CHECKOUT, with tests/python on the path.
"""

import re
import sys
from pathlib import Path

import numpy as np
import yaml
from google.protobuf import descriptor_pb2
from programs import Server, get, run

import quantd


def metrics(checkout):
    with Server(program=checkout / "build/bin/quantd") as server:
        with quantd.Client(server.address) as client:
            ones = np.ones((2, 64), np.float16)
            client.matmul(client.put_weights(ones, "nf4"), ones)
            client.dequantize(client.quantize(ones, "nf4"))
        server.wait_for(lambda: server.total("quantd_operations_total") == 4)
        text = get(f"{server.http}/metrics")[1]
    yield from (f"metric {name} {kind}" for name, kind in re.findall(r"# TYPE (\S+) (\S+)", text))
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", text, re.MULTILINE):
        yield f"metric {name} by {' '.join(sorted(re.findall(r'([a-z_]+)=', labels)))}"


def flags(checkout):
    text = run(checkout / "build/bin/quantd", "--help", code=1)
    for name, default in re.findall(r"^ +(--\w+) \(.*?default: (.*?);", text, re.M | re.S):
        yield f"quantd {name}={default}"
    for command in ("", "quantize", "dequantize", "compare", "matmul", "bench"):
        text = run(checkout / "build/bin/quantctl", *command.split(), "--help")
        for names in re.findall(r"^  (--\S+|[a-z]+)", text, re.MULTILINE):
            for name in re.findall(r"[\w-]+", re.sub(r"\{.*?\}", "", names)):
                yield " ".join(["quantctl", *command.split(), name])


def chart_values(values, path="value "):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from chart_values(value, f"{path}{key}.")
        else:
            yield f"{path}{key}: {type(value).__name__}"


def schema(checkout):
    compiled = (checkout / "client/python/quantd/schema.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        for method in (method for service in file.service for method in service.method):
            yield f"rpc {method.name} {method.input_type} {method.output_type}"
        enums = list(file.enum_type)
        for message in file.message_type:
            enums += message.enum_type
            for field in message.field:
                kind = field.type_name or field.Type.Name(field.type)
                label = field.Label.Name(field.label)
                yield f"field {message.name}.{field.name}={field.number} {label} {kind}"
        yield from (f"enum {value.name}={value.number}" for enum in enums for value in enum.value)


def surface(checkout):
    values = yaml.safe_load((checkout / "deploy/helm/quantd/values.yaml").read_text())
    return {*metrics(checkout), *flags(checkout), *chart_values(values), *schema(checkout)}


if __name__ == "__main__":
    print("\n".join(sorted(surface(Path(sys.argv[1])))))
