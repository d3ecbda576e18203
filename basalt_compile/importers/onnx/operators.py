"""What an operator means in a given opset: its schema, and the standard's body for it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import onnx
from onnx import defs, helper

from basalt_compile.errors import ParameterError
from basalt_compile.graph.node import Node
from basalt_compile.importers.onnx import registry

OLDEST_OPSET = 7  # before it, broadcasting followed other rules
LAYER_NORM_OPSET = 17  # ONNX Runtime's optimisers write the operator into older files too


def domain_of(name: str) -> str:
    """A domain's usual name: the default one has two."""
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """The version of each domain that a model or a function imports."""
    return {domain_of(entry.domain): entry.version for entry in imports}


@functools.cache
def schema_of(domain: str, operator: str, opset: int) -> Any:
    """The standard's definition of an operator in this opset, or None."""
    if (domain, operator) == ("", "LayerNormalization"):
        opset = max(opset, LAYER_NORM_OPSET)
    try:
        return defs.get_schema(operator, opset, domain)
    except defs.SchemaError:
        return None


def obstacle(domain: str, operator: str, opset: int) -> str | None:
    """Why an operator cannot be imported, or None if it can."""
    schema = schema_of(domain, operator, opset)
    if not domain and schema and schema.since_version < schema_of("", operator, max(opset, OLDEST_OPSET)).since_version:
        return (
            f"opset {opset} is too old: convert the model to opset {OLDEST_OPSET} or later with onnx.version_converter"
        )
    if not domain and not schema and (defs.has(operator) or not registry.find(domain, operator, opset)):
        return f"opset {opset} has no such operator"
    if domain == "com.microsoft.nchwc":
        return "it is laid out for one kind of CPU: have ONNX Runtime save the model at ORT_ENABLE_EXTENDED"
    if registry.find(domain, operator, opset) or (schema and has_body(schema)):
        return None
    return "there is no converter for it"


def has_body(schema: Any) -> bool:
    """Whether the standard defines the operator by others."""
    return bool(schema.has_function or schema.has_context_dependent_function)


def check(node: onnx.NodeProto, schema: Any, attributes: Iterable[str]) -> None:
    """Refuse a node that its operator's definition does not allow."""
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ParameterError(f"it has {len(node.input)} inputs, but takes {schema.min_input} to {schema.max_input}")
    for name, formal in zip(node.input, schema.inputs, strict=False):
        if not name and formal.option == defs.OpSchema.FormalParameterOption.Single:
            raise ParameterError(f"its input {formal.name} is missing")
    required = {name for name, attribute in schema.attributes.items() if attribute.required}
    if missing := required - set(attributes):
        raise ParameterError(f"its attribute {min(missing)!r} is missing")


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, Node):
        shape = [size if isinstance(size, int) else repr(size) for size in value.shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
    return helper.make_sequence_type_proto(_type_of(value[0])) if value else onnx.TypeProto()


def body(schema: Any, opset: int, node: onnx.NodeProto, inputs: Sequence[Any]) -> onnx.FunctionProto:
    """The standard's function for a node with these inputs. It is empty if there is none."""

    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_context_dependent_function:
        types = [_type_of(value).SerializeToString() for value in inputs]
        version = nearest(schema.context_dependent_function_opset_versions)
        try:
            data = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
            raise ParameterError(str(error)) from error
    else:
        data = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    return onnx.FunctionProto.FromString(data)
