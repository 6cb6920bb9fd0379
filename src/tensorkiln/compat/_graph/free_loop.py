"""Runs the training loop for programs that call `session.run` themselves."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat._graph.run import Run
from tensorkiln.compat._graph.session import Session

_WRITES = ("Assign", "Apply", "Scatter", "Accumulator")
_CONSUMES = ("IteratorGetNext", "QueueDequeue", "PyFunc", "ReaderRead")
_MOST_PLANS = 200
_IDLE_CALLS = 1000


@dataclass(frozen=True)
class Needs:
    placeholders: frozenset[str]
    writes: bool
    consumers: frozenset[str]


def needs_of(roots: Sequence[Any], fed: Sequence[Any] = ()) -> Needs:
    given = {tensor.op for tensor in fed}
    seen, waiting = set(), [getattr(root, "op", root) for root in roots]
    while waiting:
        if (op := waiting.pop()) not in seen and op not in given:
            seen.add(op)
            waiting += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return Needs(
        frozenset(op.name for op in seen if op.type == "Placeholder"),
        any(word in op.type for op in seen for word in _WRITES),
        frozenset(op.name for op in seen if any(word in op.type for word in _CONSUMES)),
    )


def after(elements: Sequence[Any], device: str = "") -> Any:
    """Makes an operation that waits for these. `tf.group` would change them, which a running session complains of."""
    graph = elements[0].graph
    node = tf.NodeDef(name=graph.unique_name("after"), op="NoOp", device=device)
    return tf.Operation.from_node_def(node, graph, control_inputs=[getattr(e, "op", e) for e in elements])


class SteppingSession(Session):
    """A session that also fetches the global step, and any due summaries, in each run that changes variables.

    So a step costs no second call, and a summary sees the values that the program fed to that step.
    """

    def watch(self, global_step: Any, summaries: Sequence[Any]) -> None:
        self._global_step, self._summaries = global_step, [(each, needs_of([each])) for each in summaries]
        self._plans: dict[Hashable, tuple[Any, Needs] | None] = {}
        self.is_watching = self.wants_summaries = False
        self.step_seen: int | None = None
        self.summaries_seen: list[bytes] = []

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        plan = self._plan(fetches) if getattr(self, "is_watching", False) else None
        if plan is None:
            return super().run(fetches, feed_dict, options, run_metadata)
        if not self.wants_summaries:
            results, self.step_seen = super().run((fetches, plan[0]), feed_dict, options, run_metadata)
            return results
        fed = {
            self.graph.as_graph_element(key).op.name for key in tf.nest.flatten(list(feed_dict or ()), True)
        }
        wanted = (fetches, plan[0], self.possible(fed, plan[1].consumers))
        results, self.step_seen, self.summaries_seen = super().run(wanted, feed_dict, options, run_metadata)
        self.wants_summaries = False
        return results

    def possible(self, fed: set[str], consumed: frozenset[str]) -> list[Any]:
        """Returns the summaries that need no other feed, and would take no input away from training."""
        return [
            each
            for each, needs in self._summaries
            if needs.placeholders <= fed and needs.consumers <= consumed
        ]

    def _plan(self, fetches: Any) -> tuple[Any, Needs] | None:
        flat = tuple(fetches) if type(fetches) in (list, tuple) else (fetches,)
        try:
            return self._plans[flat]
        except KeyError:
            pass
        except TypeError:  # nested, or tensors that cannot be hashed
            flat = tuple(tf.nest.flatten(fetches, expand_composites=True))
        key = flat if all(isinstance(each, Hashable) for each in flat) else None
        if key not in self._plans and key is not None and len(self._plans) < _MOST_PLANS:
            self._plans[key] = self._new_plan(flat)
        return self._plans.get(key)

    def _new_plan(self, flat: Sequence[Any]) -> tuple[Any, Needs] | None:
        try:
            elements = [self.graph.as_graph_element(each) for each in tf.nest.flatten(list(flat), True)]
        except (TypeError, ValueError, KeyError):  # for `run` to report
            return None
        needs = needs_of(elements)
        if not needs.writes or self.graph.finalized:
            return None
        with self.graph.as_default(), tf.control_dependencies([after(elements, self._global_step.device)]):
            return self._global_step.read_value(), needs


def loop(run: Run, session: SteppingSession, train_fn: Callable[[Any, int], Any]) -> None:
    idle, should_stop = 0, run.is_done
    while not should_stop:
        session.wants_summaries = run.duties is not None and run.duties.summaries.is_due(run.step + 1)
        session.is_watching, session.step_seen, session.summaries_seen = True, None, []
        try:
            is_finished = train_fn(session, run.step)
        except tf.errors.OutOfRangeError:
            run.end(ran_out=True)
            return
        finally:
            session.is_watching = False
        step = run.read_step() if session.step_seen is None else int(session.step_seen)
        if run.duties and session.wants_summaries:
            session.summaries_seen = session.run(session.possible(set(), frozenset()))
        if run.duties and session.summaries_seen:
            run.duties.summarise(session.summaries_seen, step)
        elif run.duties and run.duties.summaries.is_due(run.step + 1):
            run.duties.summaries.done(step)
        idle = idle + 1 if step == run.step else 0
        if idle == _IDLE_CALLS:
            tf.logging.warning("The global step stays at %d. Pass global_step= to the optimizer.", step)
        should_stop = run.after_step(step) or bool(is_finished)
    run.end()
