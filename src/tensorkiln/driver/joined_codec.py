"""Our own classes that may cross a joined cluster's network. Each is only its attributes."""

from tensorkiln.collective.codec import DataCodec
from tensorkiln.data.columns.convert import ColumnSpec
from tensorkiln.data.columns.profile import ColumnProfile, Profile
from tensorkiln.data.shards.fingerprint import Fingerprint
from tensorkiln.model.recipe import Input, Recipe
from tensorkiln.model.snapshot import Snapshot
from tensorkiln.runs import Checkpoint
from tensorkiln.train.messages import Outcome, Start
from tensorkiln.train.pace import Decision
from tensorkiln.train.setup.adapting.statistics import Moments, Quantiles, TokenCounts
from tensorkiln.train.setup.resuming.resume import Progress

CODEC = DataCodec(
    [
        *(ColumnProfile, Profile, Fingerprint, Moments, Quantiles, TokenCounts),
        *(Start, Checkpoint, Snapshot, Decision, Outcome, Progress, Recipe, Input, ColumnSpec),
    ]
)
