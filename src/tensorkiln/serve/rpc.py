"""Serves TensorFlow Serving's gRPC API."""

import functools
import math
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from tensorkiln.model.saved_model.loader import Arrays, Signature
from tensorkiln.serve import examples
from tensorkiln.serve.limits import MOST_AXES, Admission, Limits, require_size
from tensorkiln.serve.refusals import Code, Refusal, brief
from tensorkiln.serve.service import ModelService, explained, require_inputs, signature_map, signature_of
from tensorkiln.serve.versions import Version

_FIELDS = {
    **{"float32": "float_val", "float64": "double_val", "float16": "half_val", "bfloat16": "half_val"},
    **{"int64": "int64_val", "uint32": "uint32_val", "uint64": "uint64_val", "bool": "bool_val"},
    **{"object": "string_val", "complex64": "scomplex_val", "complex128": "dcomplex_val"},
}


def rpc_server(service: ModelService) -> Any:
    timeout = 1000 * service.limits.seconds
    lifetime = 10 * max(timeout, 30_000)
    options = {
        "grpc.so_reuseport": 0,  # or a second server would share the port, and get half of the requests
        "grpc.max_receive_message_length": service.limits.body_bytes,
        "grpc.server_handshake_timeout_ms": timeout,
        # A call whose headers are unfinished counts as none. Clients reconnect by themselves.
        "grpc.max_connection_idle_ms": timeout,
        # Only this ends a call whose message never comes.
        "grpc.max_connection_age_ms": lifetime,
        "grpc.max_connection_age_grace_ms": lifetime,
    }
    server, handlers = grpc.aio.server(options=list(options.items())), _Handlers(service)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(handlers, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(handlers, server)
    return server


def _answering(handler: Callable[[Any, Any], Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @functools.wraps(handler)
    async def answer(self: Any, request: Any, context: Any) -> Any:
        try:
            return await handler(self, request)
        except Exception as error:
            code, message = explained(error)
        await context.abort(grpc.StatusCode[code.value[1]], message[:2000])

    return answer


class _Handlers(
    prediction_service_pb2_grpc.PredictionServiceServicer, model_service_pb2_grpc.ModelServiceServicer
):
    def __init__(self, service: ModelService) -> None:
        self._service = service

    @_answering
    async def Predict(self, request: Any) -> Any:
        service, outputs = self._service, list(request.output_filter)
        with Admission(service.load) as ticket:
            version = await service.version(*_wanted(request))
            signature = signature_of(version, request.model_spec.signature_name, outputs, Code.NOT_READY)
            require_inputs(list(request.inputs), signature)
            inputs = {
                name: _array(proto, name, signature, ticket, service.limits)
                for name, proto in request.inputs.items()
            }
            results = await service.call(signature, inputs, outputs)
        response = predict_pb2.PredictResponse(model_spec=self._spec(version, signature))
        for name, values in results.items():
            _fill(response.outputs[name], values)
        return response

    @_answering
    async def Classify(self, request: Any) -> Any:
        spec, results = await self._on_examples("classify", request)
        response = classification_pb2.ClassificationResponse(model_spec=spec)
        for labels, scores in zip(results["classes"].tolist(), results["scores"].tolist(), strict=True):
            classes = [{"label": label, "score": score} for label, score in zip(labels, scores, strict=True)]
            response.result.classifications.add(classes=classes)
        return response

    @_answering
    async def Regress(self, request: Any) -> Any:
        spec, results = await self._on_examples("regress", request)
        values = [{"value": value} for value in results["outputs"].tolist()]
        return regression_pb2.RegressionResponse(model_spec=spec, result={"regressions": values})

    @_answering
    async def GetModelMetadata(self, request: Any) -> Any:
        if set(request.metadata_field) != {"signature_def"}:
            raise Refusal(
                f"metadata_field must be 'signature_def', but is {brief(list(request.metadata_field))}."
            )
        version = await self._service.version(*_wanted(request))
        response = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=self._spec(version, None))
        response.metadata["signature_def"].Pack(signature_map(version))
        return response

    @_answering
    async def GetModelStatus(self, request: Any) -> Any:
        return await self._service.status(*_wanted(request))

    async def _not_offered(self, request: Any, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "tensorkiln serve does not have this method.")

    MultiInference = HandleReloadConfigRequest = _not_offered

    async def _on_examples(self, method: str, request: Any) -> tuple[dict[str, Any], Arrays]:
        service, with_context = self._service, request.input.example_list_with_context
        with Admission(service.load) as ticket:
            version = await service.version(*_wanted(request))
            signature = signature_of(version, request.model_spec.signature_name)
            given = request.input.example_list.examples or with_context.examples
            rows = examples.serialised(given, len(given), with_context.context, service.limits)
            ticket.add(sum(map(len, rows)))
            return self._spec(version, signature), await examples.results_of(service, method, signature, rows)

    def _spec(self, version: Version, signature: Signature | None) -> dict[str, Any]:
        name = signature.name if signature else ""
        return {"name": self._service.name, "version": {"value": version.number}, "signature_name": name}


def _wanted(request: Any) -> tuple[str, int | None, str]:
    spec = request.model_spec
    return spec.name, spec.version.value if spec.HasField("version") else None, spec.version_label


def _array(proto: Any, name: str, signature: Signature, ticket: Admission, limits: Limits) -> np.ndarray:
    dtype, shape = tf.as_dtype(signature.inputs[name].dtype), [axis.size for axis in proto.tensor_shape.dim]
    if proto.dtype != dtype.as_datatype_enum:
        raise Refusal(f"Input {name!r} must be {dtype.name}, and the tensor has another type.")
    if len(shape) > MOST_AXES or min(shape, default=0) < 0 or proto.tensor_shape.unknown_rank:
        raise Refusal(
            f"Input {name!r} has the shape {brief(shape)}. Give every length, of at most {MOST_AXES}."
        )
    # A tensor may give one value for all of its places.
    width = max(map(len, proto.string_val[-1:]), default=0)
    count = math.prod(max(size, 1) for size in shape)
    require_size(count + width * max(count - len(proto.string_val), 0), limits, f"Input {name!r}")
    ticket.add(max(proto.ByteSize(), count * np.dtype(dtype.as_numpy_dtype).itemsize))
    try:
        return tf.make_ndarray(proto)
    except (ValueError, TypeError, OverflowError):
        raise Refusal(
            f"Input {name!r} has values that do not fill its shape {shape} as {dtype.name}."
        ) from None


def _fill(proto: Any, values: np.ndarray) -> None:
    """Writes an array into a TensorProto's typed fields, where TensorFlow Serving puts it and clients look."""
    proto.dtype = tf.as_dtype(values.dtype).as_datatype_enum
    proto.tensor_shape.CopyFrom(tf.TensorShape(values.shape).as_proto())
    field, flat = _FIELDS.get(values.dtype.name, "int_val"), values.ravel()
    if field == "half_val" or flat.dtype.kind == "c":
        flat = flat.view(np.uint16 if field == "half_val" else flat.real.dtype)
    getattr(proto, field).extend(flat.tolist())
