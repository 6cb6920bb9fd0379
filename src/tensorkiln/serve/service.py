"""Finds the model, checks tensors and calls it, for both REST and gRPC."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

from tensorkiln.data.columns.nesting import listed
from tensorkiln.errors import ModelError, TensorkilnError
from tensorkiln.model.saved_model.loader import Arrays, Signature
from tensorkiln.serve.batching import Batcher, PendingCall
from tensorkiln.serve.limits import Limits, Load
from tensorkiln.serve.refusals import Code, Refusal, brief, code_of
from tensorkiln.serve.versions import Version, Versions

_SECONDS_BETWEEN_LOOKS = 1
_log = logging.getLogger(__name__)


class ModelService:
    def __init__(self, name: str, versions: Versions, limits: Limits) -> None:
        self.name, self.versions, self.limits, self.load = name, versions, limits, Load(limits)
        self._batcher = Batcher(limits)
        self._loader = ThreadPoolExecutor(1, "tensorkiln-loader")

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            try:
                await asyncio.wrap_future(self._loader.submit(self.versions.refresh))
            except Exception:
                _log.exception("Looking for a new version failed.")

    def close(self) -> None:
        self._batcher.close()
        self._loader.shutdown(cancel_futures=True)

    async def version(self, name: str, number: int | None, label: str | None = None) -> Version:
        if not name:
            raise Refusal(f"The request names no model. This server has {self.name!r}.")
        if label:
            raise Refusal(f"No version has the label {brief(label)}. Ask for a version by its number.")
        if name == self.name:
            version = self.versions.newest if number is None else self.versions.loaded(number)
            if not version and number is not None and number < self.versions.newest.number:
                version = await self._fetched(number)
            if version:
                return version
        wanted = f"Latest({name:.100})" if number is None else f"Specific({name:.100}, {number})"
        raise Refusal(
            f"Servable not found for request: {wanted}. This server has {self.name!r}, whose newest version is "
            f"{self.versions.newest.number}.",
            Code.NOT_FOUND,
        )

    async def call(self, signature: Signature, inputs: Arrays, outputs: Sequence[str] = ()) -> Arrays:
        """Checks the inputs' shapes and calls the signature. Without `outputs`, it returns all of them."""
        shaped = {name: _shaped(inputs[name], name, signature) for name in signature.inputs if name in inputs}
        for group in signature.stacked:
            if len({shaped[name].shape[1:] for name in group}) > 1:
                shapes = {name: list(shaped[name].shape) for name in group}
                raise Refusal(f"The lists of {shapes} are stacked item by item. Make them equally long.")
        return await self._batcher.result_of(
            PendingCall(signature, shaped, tuple(outputs or signature.outputs))
        )

    async def status(self, name: str, number: int | None, label: str | None = None) -> Any:
        """Reports each version's status, with the one that serves first."""
        response = get_model_status_pb2.GetModelStatusResponse()
        failures = self.versions.failures if name == self.name and not label else {}
        loaded = [] if number in failures else [(await self.version(name, number, label)).number]
        loaded += sorted(self.versions.older, reverse=True) if number is None else []
        if number is not None and not loaded and self.versions.loaded(number):
            loaded = [number]
        for each in loaded:
            response.model_version_status.add(version=each, state="AVAILABLE", status={})
        for each, failure in sorted(failures.items(), reverse=True):
            if number in (None, each) and each not in loaded:
                problem = {"error_code": "UNKNOWN", "error_message": failure.reason}
                response.model_version_status.add(version=each, state="END", status=problem)
        return response

    async def _fetched(self, number: int) -> Version | None:
        try:
            async with asyncio.timeout(self.limits.seconds):
                return await asyncio.wrap_future(self._loader.submit(self.versions.fetch, number))
        except TimeoutError:
            raise Refusal(f"Version {number} is not loaded yet. Try again.", Code.BUSY) from None


def signature_of(
    version: Version, name: str, outputs: Sequence[str] = (), missing: Code = Code.INVALID
) -> Signature:
    model = version.model
    try:
        signature = model.signature(name)
    except ModelError:
        wanted = brief(name or "serving_default")
        raise Refusal(
            f"The model has no signature {wanted}. It has {listed(model.names)}.", missing
        ) from None
    for output in outputs:
        if output not in signature.outputs:
            raise Refusal(f"The signature has no output {brief(output)}. It has {listed(signature.outputs)}.")
    if len(set(outputs)) < len(outputs):
        raise Refusal(f"output_filter names an output twice: {brief(list(outputs))}.")
    try:
        signature.require_dense(outputs or signature.outputs)
    except ModelError as error:
        raise Refusal(str(error)) from None
    return signature


def require_inputs(given: Collection[str], signature: Signature, place: str = "The request") -> None:
    taken = listed(signature.inputs)
    for name in given:
        if name not in signature.inputs:
            raise Refusal(f"{place} has the input {brief(name)}, but the signature takes {taken}.")
    for name in signature.inputs:
        if name not in given and name not in signature.defaults:
            raise Refusal(f"{place} lacks the input {name!r}. The signature takes {taken}.")


def signature_map(version: Version) -> Any:
    return get_model_metadata_pb2.SignatureDefMap(signature_def=version.model.definitions)


def explained(error: Exception) -> tuple[Code, str]:
    code = code_of(error)
    if code is Code.INTERNAL:
        _log.error("A request failed.", exc_info=error)
    if code is Code.TIMED_OUT:
        return code, "The model took longer than the server's --timeout. Send fewer or smaller rows."
    return code, str(error) if isinstance(error, TensorkilnError) else "The server failed. Its log says why."


def _shaped(values: np.ndarray, name: str, signature: Signature) -> np.ndarray:
    stated, shape = signature.inputs[name].shape, values.shape
    if stated is None:
        return values
    # TensorFlow Serving checks no shape, so clients leave out last axes of length 1.
    if 0 < len(shape) < len(stated) and set(stated[len(shape) :]) == {1}:
        values = values.reshape(shape + stated[len(shape) :])
    if values.ndim != len(stated) or any(
        size not in (None, n) for size, n in zip(stated, values.shape, strict=True)
    ):
        wanted = [-1 if size is None else size for size in stated]
        raise Refusal(f"Input {name!r} has shape {list(shape)}, but the signature takes {wanted}.")
    return values
