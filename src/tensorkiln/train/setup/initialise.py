"""Gives a model its first weights and vocabularies: adapted, warm-started or restored."""

from typing import Any

import tensorflow as tf

from tensorkiln.model.export import read_export
from tensorkiln.model.graphs import tensor_spec
from tensorkiln.model.layers import LOOKUPS, all_layers, is_unadapted, table_layers, tables_of
from tensorkiln.model.recipe import feature_key
from tensorkiln.model.snapshot import Snapshot
from tensorkiln.model.weights import restore_tables, restore_weights
from tensorkiln.train.adapt import adapt, refuse_unadapted
from tensorkiln.train.embeddings import lookup_uses, require_room
from tensorkiln.train.feed import Feed
from tensorkiln.train.messages import Start
from tensorkiln.train.state import start_alike
from tensorkiln.train.trainee import Trainee
from tensorkiln.train.warm_start import warm_start
from tensorkiln.train.worker import Worker

_ANOTHER_MODEL = "Pass resume=False to start afresh, or train in another model_dir with warm_start= this one."


def initialise(worker: Worker, trainee: Trainee, feed: Feed, start: Start) -> list[Any]:
    """Gives the model its first weights and vocabularies, and returns the vocabularies."""
    model, sample = trainee.model, feed.sample()
    specs = {feature_key(name): spec for name, spec in trainee.recipe.features.items()}
    arrays = {key: tf.constant(sample[key]) for key in specs}
    trainee.inputs(arrays)
    stored = Snapshot.from_arrays(start.checkpoint.arrays) if start.checkpoint else None
    adapted = {id(layer) for layer in table_layers(model) if is_unadapted(layer)}
    if stored:
        restore_tables(
            model, stored.tables, lambda: trainee.is_callable and trainee.forward(arrays), _ANOTHER_MODEL
        )
    elif trainee.is_callable:
        adapt(model, trainee.forward, feed, specs)
    else:
        refuse_unadapted(model)
    in_order_of_use = trainee.rehearse(sample)
    if stored:
        restore_weights(model, stored, _ANOTHER_MODEL)
        return list(stored.tables)

    start_alike(model, worker.ring.gather, worker.ring.rank)
    uses = []
    if (
        trainee.is_callable
        and not model.run_eagerly
        and any(isinstance(layer, LOOKUPS) for layer in all_layers(model))
    ):
        uses = lookup_uses(trainee.forward, {key: tensor_spec(spec) for key, spec in specs.items()})
        require_room(uses)
    if start.warm_start is not None:
        old = start.warm_start
        snapshot = old if isinstance(old, Snapshot) else read_export(old, worker.node.scratch)[0]
        worker.say(warm_start(model, snapshot, uses, adapted))
    return tables_of(model, in_order_of_use)
