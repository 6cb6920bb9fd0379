"""`tensorkiln run`: any script, on every node."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorkiln.cluster.job import Job, Service
from tensorkiln.cluster.launchers.stage import require_slots
from tensorkiln.cluster.signals import deferring_sigterm
from tensorkiln.driver.launch import launcher_for
from tensorkiln.driver.script.node import Script
from tensorkiln.errors import ArgumentError, ClusterError
from tensorkiln.messages import Request
from tensorkiln.spark.code import PackagedFunction
from tensorkiln.spark.command import command_session
from tensorkiln.spark.scripts import files_of

_RESTARTS_AFTER_LOSSES = 3


def run_script(
    script: str,
    arguments: Sequence[str],
    *,
    workers: int,
    ps: int,
    evaluator: bool,
    spark: str | None,
    gpus: bool,
    max_restarts: int | None,
    platform: str | None,
    legacy_keras: bool,
    sync: bool,
) -> None:
    if not (os.path.isfile(script) and os.access(script, os.R_OK)):
        raise ArgumentError(
            f"{script!r} is not a file that can be read. Give the path of a Python script, with no `python` "
            "before it."
        )
    if platform and (ps or evaluator):
        raise ArgumentError(f"--platform {platform} has only workers. Leave out --ps and --evaluator.")
    path = Path(script).resolve()
    program = Script(path, arguments, Path.cwd(), files_of(path) if spark else {}, platform, legacy_keras)
    switches = {"PYTHONUNBUFFERED": True, "TF_USE_LEGACY_KERAS": legacy_keras, "TENSORKILN_SYNC": sync}
    switches["TENSORKILN_EVALUATOR"] = evaluator
    job = Job(
        PackagedFunction.of(program, {}),
        workers,
        ps,
        gpus,
        _RESTARTS_AFTER_LOSSES if max_restarts is None else max_restarts,
        environment={name: "1" for name, is_on in switches.items() if is_on},
        exits_at_once=True,
        restarts_after_exits=max_restarts is not None,
        has_evaluator=evaluator,
    )
    service = _Stopper()
    with deferring_sigterm(service.request_stop), command_session(spark) as session:
        if session is not None:
            require_slots(session, job.nodes)
        launcher_for(job, [], session).run(job, service)


class _Stopper(Service):
    """Passes SIGTERM on to the scripts, so that they can save."""

    def __init__(self) -> None:
        self._is_heard = self._is_stopping = False

    def request_stop(self) -> bool:
        self._is_stopping = True
        return self._is_heard

    def serve(self, request: Request[Any]) -> bool:
        """Answers `IsStopping`."""
        self._is_heard = True
        return self._is_stopping

    def restarting(self, reason: str) -> None:
        self._is_heard = False
        if self._is_stopping:
            raise ClusterError(f"While the scripts were stopping, {reason}.")

    def remote(self) -> Service:
        return _Stopper()
