"""Our own classes that may cross a joined cluster's network. Each is only its attributes."""

from tensorkiln.collective.codec import DataCodec
from tensorkiln.data.convert import ColumnSpec
from tensorkiln.data.fingerprint import Fingerprint
from tensorkiln.data.profile import ColumnProfile, Profile
from tensorkiln.model.recipe import Input, Recipe
from tensorkiln.model.snapshot import Snapshot
from tensorkiln.runs import Checkpoint
from tensorkiln.train.messages import Outcome, Start
from tensorkiln.train.pace import Verdict
from tensorkiln.train.resume import Progress
from tensorkiln.train.statistics import Moments, Quantiles, TokenCounts

CODEC = DataCodec(
    [
        *(ColumnProfile, Profile, Fingerprint, Moments, Quantiles, TokenCounts),
        *(Start, Checkpoint, Snapshot, Verdict, Outcome, Progress, Recipe, Input, ColumnSpec),
    ]
)
