"""tensorkiln's Keras layers."""

from tensorkiln.layers.sharded_embedding import ShardedEmbedding

__all__ = ["ShardedEmbedding"]
