"""Refuses, before the first step, what cannot work on a table of which each worker has a part."""

from collections.abc import Sequence
from typing import Any

import keras

from tensorkiln.collective.mesh import Mesh
from tensorkiln.errors import ArgumentError, ModelError
from tensorkiln.model.layers import sharded_layers
from tensorkiln.train.tables.updates import obstacle_in


def require_shardable(model: Any, mesh: Mesh) -> None:
    for layer in sharded_layers(model):
        if layer.share[:2] != (mesh.rank, mesh.size):
            raise ModelError(
                f"ShardedEmbedding {layer.name!r} was built outside `build`, so every worker has its whole table. "
                "Make the layer in `build`, and give `fit` the old weights as warm_start."
            )
        if mesh.size > 1 and model.run_eagerly:
            raise ModelError(
                f"With run_eagerly=True, the workers cannot be shown to share ShardedEmbedding {layer.name!r} "
                "rightly. Drop it, or use workers=1."
            )


def require_row_optimizer(layer: Any, applier: Any) -> None:
    """`applier` is the optimizer to which the step gives the gradients."""
    if isinstance(applier, keras.optimizers.LossScaleOptimizer):
        raise ModelError(
            f"ShardedEmbedding {layer.name!r} cannot be trained under a LossScaleOptimizer, which mixed_float16 "
            "brings. Use mixed_bfloat16, which needs none."
        )
    for setting, remedy in (
        ("use_ema", "Pass ema_decay= to `fit`"),
        ("gradient_accumulation_steps", "Raise batch_size"),
    ):
        if getattr(applier, setting, None):
            raise ModelError(
                f"The optimizer's {setting} cannot cover ShardedEmbedding {layer.name!r}. {remedy} instead."
            )
    if obstacle := obstacle_in(layer.optimizer or applier):
        raise ModelError(
            f"ShardedEmbedding {layer.name!r} updates only the rows in use, and {obstacle} has no such form. Give "
            'the layer an optimizer of its own: "sgd", "adagrad", "adam" or "ftrl", without momentum, '
            "weight_decay, use_ema or gradient_accumulation_steps."
        )
    if layer.optimizer not in (None, applier) and layer.optimizer.loss_scale_factor:
        raise ModelError(
            f"The optimizer of ShardedEmbedding {layer.name!r} has a loss_scale_factor, but only the model's scales "
            "the loss. Give it to that one."
        )


def require_no_saving(model: Any, callbacks: Sequence[Any]) -> None:
    """Refuses Keras's callbacks that would write one worker's rows as if they were the table."""
    for layer in [each for each in sharded_layers(model) if each.share.size > 1][:1]:
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.ModelCheckpoint):
                remedy = (
                    'Use model_dir for checkpoints, and export="best" with `monitor` for the best weights.'
                )
            elif isinstance(callback, keras.callbacks.TensorBoard) and callback.embeddings_freq:
                remedy = "Drop its embeddings_freq."
            else:
                continue
            raise ArgumentError(
                f"{type(callback).__name__} needs the whole table of ShardedEmbedding {layer.name!r}, which no "
                f"worker has. {remedy}"
            )
