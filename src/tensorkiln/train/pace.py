"""Decides how many steps run between two looks at the metrics and at requests to stop or save, and times them."""

import time

from tensorkiln.messages import message

ROUND_SECONDS = 0.4


@message
class Decision:
    """What all workers do after a round. The chief sets the pace and the saves, and any worker may terminate."""

    steps: int
    saves: bool
    terminates: bool


def next_round(steps: int, ran: int, seconds: float) -> int:
    """Chooses the steps for a round of about ROUND_SECONDS, given that `ran` of the `steps` took `seconds`."""
    fitting = int(ROUND_SECONDS * ran / max(seconds, 1e-6))
    # A few steps say little about speed, since a call's own cost dominates them.
    return max(1, min(fitting, 8 * steps) if ran >= steps else min(max(fitting, steps // 2), steps))


def steps_until_due(step: int, every: int | None, last: float) -> float:
    """Steps until the next multiple of `every`, or until step `last` if that comes first."""
    return min(last - step, every - step % every if every else last)


class Meter:
    """Rows a second, and the shares of time, since the last `reset`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.rows = 0
        self.input_seconds = self.exchange_seconds = self.seconds = 0.0

    def add(self, rows: int, started: float, fed: float, exchange_seconds: float) -> None:
        self.rows += rows
        self.seconds += time.perf_counter() - started
        self.input_seconds += fed - started
        self.exchange_seconds += exchange_seconds

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds if self.seconds else 0.0

    def scalars(self) -> dict[str, float]:
        if not self.seconds:
            return {}
        shares = {
            "input": self.input_seconds / self.seconds,
            "exchange": self.exchange_seconds / self.seconds,
        }
        shares["compute"] = 1 - sum(shares.values())
        return {"speed/rows_per_second": self.rows_per_second} | {
            f"time_share/{k}": v for k, v in shares.items()
        }
