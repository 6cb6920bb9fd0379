"""Serves TensorFlow Serving's REST API over ASGI. A framework would cost more than a small model's call."""

import asyncio
import re
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from google.protobuf import json_format

from tensorkiln.serve import examples, json_tensors
from tensorkiln.serve.limits import Admission, require_size
from tensorkiln.serve.refusals import Code, Refusal, brief
from tensorkiln.serve.service import ModelService, explained, signature_map, signature_of
from tensorkiln.serve.versions import Version

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
HEALTH = "/health"
_ROUTE = re.compile(
    r"/v1/models/([^/:]+)(?:/versions/([0-9]{1,18})|/labels/(\w+))?(:predict|:classify|:regress|/metadata)?",
    re.IGNORECASE | re.ASCII,
)
_LARGE = 1 << 16
_JSON = (b"content-type", b"application/json")


class Rest:
    def __init__(self, service: ModelService) -> None:
        self._service = service

    async def __call__(
        self, scope: Message, receive: Receive, send: Callable[[Message], Awaitable[None]]
    ) -> None:
        try:
            status, body = 200, await self._answer(scope, receive)
        except Exception as error:
            code, message = explained(error)
            status, body = code.value[0], orjson.dumps({"error": message.encode(errors="replace").decode()})
        headers = [_JSON, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, scope: Message, receive: Receive) -> bytes:
        service, method, path = self._service, scope["method"], scope["path"]
        if path == HEALTH and method in ("GET", "HEAD"):
            return orjson.dumps({"name": service.name, "version": str(service.versions.newest.number)})
        route = _ROUTE.fullmatch(path)
        action = (route[4] or "").lower() if route else ""
        if not route or method != ("POST" if action.startswith(":") else "GET"):
            raise Refusal(
                f"Malformed request: {method} {brief(path)}. GET /v1/models/{service.name} or its /metadata, or "
                "POST to its :predict, :classify or :regress.",
                Code.INVALID if path.lower().startswith("/v1/") else Code.NOT_FOUND,
            )
        wanted = route[1], int(route[2]) if route[2] else None, route[3]
        if not action:
            return orjson.dumps(_as_json(await service.status(*wanted)))
        if action == "/metadata":
            version = await service.version(*wanted)
            spec = {"name": service.name, "signature_name": "", "version": str(version.number)}
            return orjson.dumps(
                {"model_spec": spec, "metadata": {"signature_def": _as_json(signature_map(version))}}
            )
        with Admission(service.load) as ticket:
            version = await service.version(*wanted)
            return await self._computed(action[1:], version, await self._body(scope, receive, ticket))

    async def _computed(self, method: str, version: Version, body: bytes) -> bytes:
        request = json_tensors.parse(body)
        signature = signature_of(version, request["signature_name"])
        if method == "predict":
            inputs = await _worked_out(len(body), json_tensors.inputs_of, request, signature)
            request = dict.fromkeys(request)  # Parsed values are large, and need not wait in the queue.
            results = await self._service.call(signature, inputs)
            return json_tensors.dump(json_tensors.answer_of(request, results), results)
        examples.outputs_for(method, signature)
        given = await _worked_out(len(body), examples.examples_of, request, signature, self._service.limits)
        results = await examples.results_of(self._service, method, signature, given)
        if method == "regress":
            return json_tensors.dump({"results": results["outputs"].tolist()}, results)
        rows = zip(results["classes"].tolist(), results["scores"].tolist(), strict=True)
        return json_tensors.dump({"results": [list(zip(*row, strict=True)) for row in rows]}, results)

    async def _body(self, scope: Message, receive: Receive, ticket: Admission) -> bytes:
        limits, headers = self._service.limits, dict(scope["headers"])
        require_size(int(headers.get(b"content-length", 0)), limits)
        chunks, size, has_more = [], 0, True
        try:
            async with asyncio.timeout(limits.seconds):
                while has_more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise Refusal("The request was cut off.")
                    chunks.append(message["body"])
                    size, has_more = size + len(chunks[-1]), message["more_body"]
                    require_size(size, limits)
                    ticket.add(len(chunks[-1]))
        except TimeoutError:
            raise Refusal(f"The request did not arrive within {limits.seconds} s.", Code.TOO_SLOW) from None
        body, encoding = b"".join(chunks), headers.get(b"content-encoding", b"identity").lower()
        if encoding == b"identity":
            return body
        try:
            body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limits.body_bytes + 1)
        except zlib.error:
            raise Refusal("The request has a Content-Encoding, but is not valid gzip.") from None
        require_size(len(body), limits)
        ticket.add(len(body))
        return body


async def _worked_out(size: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function: in a thread for a large request, so that small ones are answered meanwhile."""
    return await asyncio.to_thread(function, *arguments) if size > _LARGE else function(*arguments)


def _as_json(message: Any) -> Any:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
