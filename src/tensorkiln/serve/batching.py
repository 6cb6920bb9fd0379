"""Requests that wait at the same time share a call of the model. None waits for company."""

import asyncio
import logging
import time
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tensorkiln.model.loader import Arrays, Signature
from tensorkiln.serve.limits import Limits
from tensorkiln.serve.refusals import Code, Refusal

Outcome = Arrays | Exception
_FIRST_CHECKS = 20
_CHECK_EVERY = 200
# A call that never ends holds up its batch for two timeouts.
_TIMEOUTS_IN_QUEUE = 3
_ROUNDING = 1e-4
_log = logging.getLogger(__name__)


class Call:
    def __init__(self, signature: Signature, inputs: Arrays, outputs: tuple[str, ...]) -> None:
        self.signature, self.inputs, self.outputs = signature, inputs, outputs
        self.rows = _rows(signature, inputs, outputs)
        """0 if it cannot share a call."""
        shapes = tuple((name, values.shape[1:]) for name, values in inputs.items())
        self.kind: Hashable = (signature, outputs, shapes) if self.rows else object()
        self.made = time.monotonic()

    def alone(self, seconds: int) -> Outcome:
        try:
            return self.signature(self.inputs, self.outputs, seconds)
        except Exception as error:
            return error


@dataclass
class _Record:
    checks: int = 0
    batches: int = 0
    is_row_wise: bool = True


class Runner:
    """Gives each call what it would get alone."""

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds
        self._records: weakref.WeakKeyDictionary[Signature, _Record] = weakref.WeakKeyDictionary()

    def run(self, calls: Sequence[Call]) -> Iterator[Sequence[Outcome]]:
        """The calls are of one kind. Their outcomes come in order, as soon as they are known."""
        if len(calls) > 1:
            record = self._records.setdefault(calls[0].signature, _Record())
            if record.is_row_wise and (shares := self._together(calls, record)):
                yield shares
                return
        yield from ([call.alone(self._seconds)] for call in calls)

    def _together(self, calls: Sequence[Call], record: _Record) -> list[Arrays] | None:
        first = calls[0]
        inputs = {name: np.concatenate([call.inputs[name] for call in calls]) for name in first.inputs}
        results = Call(first.signature, inputs, first.outputs).alone(self._seconds)
        if isinstance(results, Exception):
            return None
        ends = np.cumsum([call.rows for call in calls]).tolist()
        if all(values.shape[:1] == (ends[-1],) for values in results.values()):
            shares: list[Arrays] = [
                {name: values[end - call.rows : end] for name, values in results.items()}
                for call, end in zip(calls, ends, strict=True)
            ]
            if self._hold_alone(calls, shares, record):
                return shares
        record.is_row_wise = False
        _log.warning(
            "Signature %r gives a row other results beside other rows, so its requests are not batched.",
            first.signature.name,
        )
        return None

    def _hold_alone(self, calls: Sequence[Call], shares: Sequence[Arrays], record: _Record) -> bool:
        """A model may mix its rows, as by ranking or padding them. The first batches, and some later, tell."""
        record.batches += 1
        # Copies of one request, as a load test sends, show little.
        if record.checks < _FIRST_CHECKS and _differ(calls):
            record.checks += 1
        elif record.batches % _CHECK_EVERY != 1:
            return True
        return all(_same(calls[place].alone(self._seconds), shares[place]) for place in range(len(calls)))


class Batcher:
    """For the event loop. The model runs in a thread, and meanwhile the next batch gathers."""

    def __init__(self, limits: Limits) -> None:
        self._most_rows, self._runner = limits.batch_rows, Runner(limits.seconds)
        self._patience = _TIMEOUTS_IN_QUEUE * limits.seconds
        self._waiting: deque[tuple[Call, asyncio.Future[Outcome]]] = deque()
        self._thread = ThreadPoolExecutor(1, "tensorkiln-model")
        self._is_busy = False

    async def result_of(self, call: Call) -> Arrays:
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        self._waiting.append((call, answer))
        if not self._is_busy:
            self._is_busy = True
            loop.call_soon(self._start, loop)  # After the requests that arrived with this one.
        outcome = await answer
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        """Takes the oldest call, and those of its kind."""
        calls: list[Call] = []
        answers, rows, oldest = [], 0, time.monotonic() - self._patience
        for _ in range(len(self._waiting)):
            call, answer = self._waiting.popleft()
            if answer.done():  # The client has given up.
                continue
            if call.made < oldest:
                answer.set_result(
                    Refusal(f"The request waited over {self._patience} s. Try again.", Code.BUSY)
                )
            elif calls and (call.kind != calls[0].kind or rows + call.rows > self._most_rows):
                self._waiting.append((call, answer))
            else:
                calls.append(call)
                answers.append(answer)
                rows += call.rows
        self._is_busy = bool(calls)
        if calls:
            self._thread.submit(self._run, loop, calls, answers)

    def _run(
        self, loop: asyncio.AbstractEventLoop, calls: list[Call], answers: list[asyncio.Future[Outcome]]
    ) -> None:
        try:
            for outcomes in self._runner.run(calls):
                if len(outcomes) == len(answers):
                    break
                loop.call_soon_threadsafe(_deliver, answers[: len(outcomes)], outcomes)
                answers = answers[len(outcomes) :]
        except Exception as error:
            outcomes = [error] * len(answers)
        # In one callback, so that the next batch starts before these answers are written.
        loop.call_soon_threadsafe(self._finish, loop, answers, outcomes)

    def _finish(
        self,
        loop: asyncio.AbstractEventLoop,
        answers: Sequence[asyncio.Future[Outcome]],
        outcomes: Sequence[Outcome],
    ) -> None:
        _deliver(answers, outcomes)
        self._start(loop)


def _deliver(answers: Sequence[asyncio.Future[Outcome]], outcomes: Sequence[Outcome]) -> None:
    for answer, outcome in zip(answers, outcomes, strict=True):
        if not answer.done():
            answer.set_result(outcome)


def _rows(signature: Signature, inputs: Arrays, outputs: Sequence[str]) -> int:
    tensors = [*(signature.inputs[name] for name in inputs), *(signature.outputs[name] for name in outputs)]
    if any(tensor.shape is not None and tensor.shape[:1] != (None,) for tensor in tensors):
        return 0
    counts = {len(values) if values.ndim else 0 for values in inputs.values()}
    return counts.pop() if len(counts) == 1 else 0


def _differ(calls: Sequence[Call]) -> bool:
    first = calls[0].inputs
    return any(not np.array_equal(first[name], call.inputs[name]) for call in calls[1:] for name in first)


def _same(alone: Outcome, share: Arrays) -> bool:
    return not isinstance(alone, Exception) and all(_close(alone[name], share[name]) for name in share)


def _close(alone: np.ndarray, shared: np.ndarray) -> bool:
    if alone.shape != shared.shape or "float" not in alone.dtype.name:
        return np.array_equal(alone, shared)
    # Another number of rows sums in another order.
    size = np.abs(alone[np.isfinite(alone)]).max(initial=0)
    return np.allclose(alone, shared, rtol=_ROUNDING, atol=_ROUNDING * float(size), equal_nan=True)
