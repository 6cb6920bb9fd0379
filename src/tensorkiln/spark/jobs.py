"""Runs a Spark job in the background, where it can be watched and cancelled."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from tensorkiln.errors import ClusterError
from tensorkiln.spark.session import is_connect

_CANCEL_SECONDS = 10
_INHERITED_PROPERTIES = ("spark.scheduler.pool",)
_JAVA_TOO_NEW = "java.nio.DirectByteBuffer.<init>(long, int) not available"
JAVA_FOR_SPARK_3 = (
    "Spark 3.5 cannot pass Arrow data on Java 21 or later. Point JAVA_HOME at Java 17, or use Spark 4."
)


class BackgroundJob:
    """Collects a frame in a thread of its own."""

    def __init__(self, spark: Any, frame: Any, description: str) -> None:
        self.rows: list[Any] = []
        self.error: BaseException | None = None
        self._spark = spark
        self._name = f"tensorkiln-{uuid.uuid4().hex}"
        self._tasks_in_flight: int | None = None
        inherited = {}
        if not is_connect(spark):
            inherited = {key: spark.sparkContext.getLocalProperty(key) for key in _INHERITED_PROPERTIES}
        self._thread = threading.Thread(
            target=self._collect, args=(frame, description, inherited), daemon=True
        )
        self._thread.start()

    def wait(self, seconds: float) -> bool:
        """Waits at most this long, and returns whether the job has ended."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def active_tasks(self) -> int | None:
        """Counts the job's running tasks. None if the server does not tell."""
        if is_connect(self._spark):
            return self._tasks_in_flight
        tracker = self._spark.sparkContext.statusTracker()
        jobs = filter(None, map(tracker.getJobInfo, tracker.getJobIdsForGroup(self._name)))
        stages = filter(None, map(tracker.getStageInfo, {stage for job in jobs for stage in job.stageIds}))
        return sum(stage.numActiveTasks for stage in stages)

    def cancel(self) -> None:
        # Asked again and again, because a query is a series of jobs and may be between two of them.
        deadline = time.monotonic() + _CANCEL_SECONDS
        while not self.wait(0) and time.monotonic() < deadline:
            try:
                if is_connect(self._spark):
                    self._spark.interruptTag(self._name)
                else:
                    self._spark.sparkContext.cancelJobGroup(self._name)
            except Exception:  # a session that is gone has no jobs
                return
            self.wait(0.25)

    def _collect(self, frame: Any, description: str, inherited: dict[str, str | None]) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                if is_connect(self._spark):
                    self._spark.addTag(self._name)
                    if hasattr(type(self._spark), "registerProgressHandler"):
                        self._spark.registerProgressHandler(self._note_progress)
                        cleanup.callback(self._spark.removeProgressHandler, self._note_progress)
                else:
                    for key, value in inherited.items():
                        self._spark.sparkContext.setLocalProperty(key, value)
                    self._spark.sparkContext.setJobGroup(self._name, description, interruptOnCancel=True)
                self.rows = frame.collect()
        except BaseException as error:
            self.error = error

    def _note_progress(self, inflight_tasks: int, **_: Any) -> None:
        # Handlers hear of every query of the session, each in the thread that runs it.
        if threading.current_thread() is self._thread:
            self._tasks_in_flight = inflight_tasks


@contextlib.contextmanager
def reading_data() -> Iterator[None]:
    """Turns the failure of a Spark action on the user's data into a short ClusterError."""
    try:
        yield
    except Exception as error:
        raise ClusterError(f"Spark failed while it read the data. {summary_of(error)}") from error


def summary_of(error: BaseException) -> str:
    """Strips the Java frames from a failed job's message, and adds the remedy for a Java that is too new."""
    lines = [line for line in str(error).splitlines() if not line.lstrip().startswith(("at ", "... "))]
    summary = "\n".join(lines).split("Driver stacktrace")[0].split("JVM stacktrace")[0].strip()[-4000:]
    return f"{JAVA_FOR_SPARK_3}\n{summary}" if _JAVA_TOO_NEW in summary else summary
