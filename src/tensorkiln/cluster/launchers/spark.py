"""Launches agents as the tasks of one Spark stage, which dial a supervisor on the driver."""

import os
from dataclasses import dataclass
from typing import Any

from tensorkiln.cluster.gang import Gang
from tensorkiln.cluster.group import Agents, Launcher
from tensorkiln.cluster.job import Job
from tensorkiln.cluster.launchers.stage import AgentTask, MakeLoader, Stage
from tensorkiln.cluster.net.addresses import DRIVER_HOST, driver_host
from tensorkiln.cluster.supervisor import Supervisor
from tensorkiln.spark.session import is_connect, is_on_this_machine, setting

NOWHERE = "none"
"""As TENSORKILN_DRIVER_HOST: the executors cannot reach this Spark Connect client."""


@dataclass
class SparkLauncher(Launcher):
    spark: Any
    frame: Any
    """With a partition for each node."""
    make_loader: MakeLoader

    def launch(self, job: Job, follows_loss: bool) -> Agents:
        return Supervisor(
            Gang(job, *driver_address(self.spark)),
            lambda address: Stage(
                self.spark, self.frame, AgentTask(address, self.make_loader), job, follows_loss
            ),
        )


def driver_address(spark: Any) -> tuple[str, str]:
    """Returns what the executors dial, and what the driver binds."""
    chosen = os.environ.get(DRIVER_HOST)
    if chosen == NOWHERE and not is_connect(spark):
        chosen = None  # classic executors always reach their driver
    if chosen or is_connect(spark) or is_on_this_machine(spark):
        host = bind = driver_host(chosen) if chosen else "127.0.0.1"
    else:
        host = setting(spark, "spark.driver.host")
        bind = setting(spark, "spark.driver.bindAddress", host)
    return host, bind
