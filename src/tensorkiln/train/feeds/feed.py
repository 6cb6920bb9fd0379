"""Hands the training loop several steps' rows at a time, in step with the other workers."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensorkiln.collective.mesh import Mesh
from tensorkiln.data.columns.convert import ColumnSpec, Shape, to_numpy
from tensorkiln.data.columns.nesting import unnest
from tensorkiln.data.columns.profile import Profile
from tensorkiln.data.columns.stacking import require_equal_lengths
from tensorkiln.data.shards.batches import batch_widths, chunks, padded_to, rows_per_chunk
from tensorkiln.data.shards.fingerprint import fingerprint
from tensorkiln.data.shards.schedule import Schedule
from tensorkiln.data.shards.shard import Shard
from tensorkiln.errors import DataError

Rows = Mapping[str, pa.Array]


@dataclass(frozen=True)
class StepRows:
    """This worker's rows for some consecutive steps.

    Where it has no row in a step it gets a stand-in with a share of 0. So every worker runs the same graph,
    and no model sees an empty batch, which would turn BatchNorm's statistics into NaN.
    """

    arrays: dict[str, np.ndarray]
    bounds: np.ndarray
    """Step i has the rows from bounds[i] up to bounds[i + 1]."""
    shares: np.ndarray
    """This worker's fraction of each step's rows."""
    widths: dict[str, np.ndarray]
    """For padded arrays, each step's row shape: its fixed lengths, or the longest lists in the global batch."""
    totals: np.ndarray
    """Each step's rows in all workers."""
    leads: np.ndarray
    """The worker that has each step's first row, if the workers hold its rows in turn. -1 if the step is worker 0's
    rows, then worker 1's, and so on."""

    @property
    def rows(self) -> int:
        return int(self.totals.sum())


class EpochReader(abc.ABC):
    """Reads one epoch, some steps at a time. Every worker makes the same calls."""

    @property
    @abc.abstractmethod
    def is_done(self) -> bool: ...

    @abc.abstractmethod
    def take(self, most_steps: int) -> StepRows: ...


class Feed(abc.ABC):
    profile: Profile
    steps: int | None
    """In an epoch, if known."""
    is_endless = False
    pads_lists = True
    """False if the rows arrive in batches that are dense already."""
    is_profiled = False
    """Whether `profile` is of all rows, and they can be read at little cost."""

    def __init__(self, name: str, mesh: Mesh) -> None:
        self.name, self.mesh = name, mesh
        self.specs: Mapping[str, ColumnSpec] = {}
        self.lengths: Mapping[str, Shape] = {}
        self._apart: Sequence[str] = ()
        self._singly = False
        self._stacked: Sequence[Sequence[str]] = ()
        self._stand_in: Rows = {}

    def convert_by(self, specs: Mapping[str, ColumnSpec], stacked: Sequence[Sequence[str]] = ()) -> None:
        """Sets the specs by which rows become arrays. Raises in every worker alike if the data does not suit them.

        For `stacked`, see `Recipe.stacked`.
        """
        try:
            for spec in specs.values():
                self.profile.check(spec)
            self.specs, self._stacked = specs, stacked
            self._check_values()
            rows = self.mesh.all_gather(self._first_row())
            self._stand_in = next(row for row in rows if row is not None)
            self.sample()
        except DataError as error:
            raise DataError(f"In {self.name}: {error}") from None

    def pad_to(self, lengths: Mapping[str, Shape], apart: Sequence[str] = (), singly: bool = False) -> None:
        """Pads these arrays to at least these row shapes from now on.

        Rows that still differ in the shape of an array in `apart` get separate steps. With `singly`, every row does.
        """
        self.lengths, self._apart, self._singly = lengths, apart, singly

    def whole_profile(self) -> Profile:
        """Returns a profile that covers the lengths of every row's lists. Every worker must call this."""
        return self.profile

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(spec.column for spec in self.specs.values()))

    def sample(self) -> dict[str, np.ndarray]:
        """Returns one real row, the same in every worker."""
        return {key: to_numpy(self._stand_in[spec.column], spec) for key, spec in self.specs.items()}

    def step_rows(
        self, rows: Rows | None, sizes: np.ndarray, totals: np.ndarray, leads: np.ndarray
    ) -> StepRows:
        """Converts rows for some steps. `sizes` are this worker's row counts by step, and `totals` all workers'."""
        if rows and not self.is_profiled:
            require_equal_lengths(rows, self._stacked)
        if self._apart or self._singly:
            rows, sizes, totals, leads = self._separated(rows, sizes, totals, leads)
        varying = {key: spec for key, spec in self.specs.items() if spec.varies}
        widths = {key: self._widths(rows or self._stand_in, key, sizes) for key in varying}
        if widths:
            everyone = self.mesh.all_gather(widths)
            widths = {key: np.max([theirs[key] for theirs in everyone], axis=0) for key in widths}
        gaps = (np.cumsum(sizes) - sizes)[sizes == 0]
        arrays = {}
        for key, spec in self.specs.items():
            parts = [each[spec.column] for each in (rows, self._stand_in if len(gaps) else None) if each]
            if key in varying:
                room = np.concatenate([widths[key], batch_widths(parts[-1][:1], spec, np.ones(1, int))])
                values = [padded_to(part, spec, room) for part in parts]
            else:
                values = [to_numpy(part, spec) for part in parts]
            if len(gaps):
                values[0] = np.insert(values[0][: sizes.sum()], gaps, values[-1], axis=0)
            arrays[key] = values[0]
        bounds = np.concatenate([[0], np.cumsum(np.maximum(sizes, 1))]).astype(np.int32)
        widths = {key: value.astype(np.int32) for key, value in widths.items()}
        return StepRows(
            arrays,
            bounds,
            (sizes / totals).astype(np.float32),
            widths,
            totals.astype(np.int32),
            leads.astype(np.int32),
        )

    def _check_values(self) -> None:
        """Reads the columns of which the profile cannot tell whether they suit, if that costs little."""
        return

    def _widths(self, rows: Rows, key: str, sizes: np.ndarray) -> np.ndarray:
        spec = self.specs[key]
        widths = batch_widths(rows[spec.column][: sizes.sum()], spec, sizes)
        return np.maximum(widths, np.array(self.lengths[key])) if key in self.lengths else widths

    def _separated(
        self, rows: Rows | None, sizes: np.ndarray, totals: np.ndarray, leads: np.ndarray
    ) -> tuple[Rows | None, np.ndarray, np.ndarray, np.ndarray]:
        """Cuts each step into one for each shape of its rows, in all workers alike."""
        steps = np.repeat(np.arange(len(sizes)), sizes)
        own: dict[tuple[int, ...], list[int]] = {}
        if rows:
            shapes = [self._widths(rows, key, np.ones_like(steps)) for key in self._apart]
            if self._singly:
                shapes = [np.full_like(steps, self.mesh.rank), np.arange(len(steps))]
            for number, group in enumerate(np.column_stack([steps, *shapes]).tolist()):
                own.setdefault(tuple(group), []).append(number)
        everyone = self.mesh.all_gather({group: len(numbers) for group, numbers in own.items()})
        groups = sorted(set().union(*everyone))
        if len(groups) == len(sizes):
            return rows, sizes, totals, leads
        counts = np.array([[theirs.get(group, 0) for theirs in everyone] for group in groups])
        origins = np.array([group[0] for group in groups])
        order = [number for group in groups for number in own.get(group, ())]
        return (
            rows and {name: array.take(order) for name, array in rows.items()},
            counts[:, self.mesh.rank],
            counts.sum(axis=1),
            np.where(counts.sum(axis=1) == totals[origins], leads[origins], -1),
        )

    @abc.abstractmethod
    def read(self, seed: tuple[int, ...] | None = None, first_step: int = 0) -> EpochReader: ...

    @abc.abstractmethod
    def own_rows(self) -> Iterator[Rows]:
        """Reads this worker's rows once, without keeping in step with the other workers."""

    @abc.abstractmethod
    def identity(self) -> tuple[str, list[int]]:
        """Returns a fingerprint of the data, and one of each worker's part of it."""

    @abc.abstractmethod
    def _first_row(self) -> Rows | None: ...


class ShardFeed(Feed):
    is_profiled = True

    def __init__(
        self, name: str, mesh: Mesh, shard: Shard, profiles: Sequence[Profile], batch_size: int
    ) -> None:
        super().__init__(name, mesh)
        self.shard = shard
        self.profile = Profile.total(profiles)
        if not self.profile.rows:
            raise DataError(f"{name.capitalize()} is empty: it has no rows.")
        self.schedule = Schedule([profile.rows for profile in profiles], batch_size)
        self.steps = self.schedule.steps

    def read(self, seed: tuple[int, ...] | None = None, first_step: int = 0) -> EpochReader:
        return _ShardReader(self, seed, first_step)

    def own_rows(self) -> Iterator[Rows]:
        return chunks(self.shard, self.specs, 1, None)

    def identity(self) -> tuple[str, list[int]]:
        prints = self.mesh.all_gather(fingerprint(self.shard, self.columns))
        content = sum(each.content for each in prints) % 2**64
        return f"{self.profile.rows:,} rows with digest {content:016x}", [each.arrangement for each in prints]

    def _check_values(self) -> None:
        specs = self.specs
        doubtful = {key: s for key, s in specs.items() if self.profile.columns[s.column].may_change_in(s)}
        stacked = {name for group in self._stacked for name in group}
        read = doubtful | {key: spec for key, spec in specs.items() if spec.column in stacked}
        if not read:
            return
        problem = None
        try:
            for rows in chunks(self.shard, read, 1, None):
                require_equal_lengths(rows, self._stacked)
                for spec in doubtful.values():
                    to_numpy(unnest(rows[spec.column], densify=False)[1], dataclasses.replace(spec, shape=()))
        except DataError as error:
            problem = str(error)
        if problem := next(filter(None, self.mesh.all_gather(problem)), None):
            raise DataError(problem)

    def _first_row(self) -> Rows | None:
        if not self.shard.rows:
            return None
        # Taken, not sliced: a slice would keep its whole buffer.
        return {name: array.take([0]) for name, array in self.shard.cursor(self.columns).take(1).items()}


class _ShardReader(EpochReader):
    def __init__(self, feed: ShardFeed, seed: tuple[int, ...] | None, first_step: int) -> None:
        self._feed, self._step = feed, first_step
        schedule = feed.schedule
        self._cursor = feed.shard.cursor(
            feed.columns, seed, int(schedule.positions(first_step, 0)[0, feed.mesh.rank])
        )
        largest_part = -(-schedule.batch_size * max(schedule.shard_rows) // schedule.rows)
        specs = {
            key: dataclasses.replace(spec, shape=feed.lengths.get(key, spec.shape))
            for key, spec in feed.specs.items()
        }
        self._most_steps = max(1, rows_per_chunk(specs, feed.profile) // largest_part)

    @property
    def is_done(self) -> bool:
        return self._step >= self._feed.schedule.steps

    def take(self, most_steps: int) -> StepRows:
        schedule = self._feed.schedule
        steps = min(most_steps, self._most_steps, schedule.steps - self._step)
        sizes = np.diff(schedule.positions(self._step, steps), axis=0)
        own = sizes[:, self._feed.mesh.rank]
        leads = schedule.leads(self._step, steps)
        self._step += steps
        return self._feed.step_rows(
            self._cursor.take(int(own.sum())) if own.any() else None, own, sizes.sum(axis=1), leads
        )
