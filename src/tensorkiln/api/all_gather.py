"""`tk.all_gather`: the rows of all workers, within a model or loss."""

from typing import TypeVar

from tensorkiln.train.parallel.local_batch import CURRENT_BATCH

T = TypeVar("T")


def all_gather(tensor: T) -> T:
    """Gathers the rows of all workers within a model or loss, in the global batch's order and with gradients.

    Write the code as for one worker: it computes the same with this call as without. The call says where the
    workers exchange rows, which is cheapest where a tensor is narrow. It also lets them share a step in which a
    branch, a loop or a nested function mixes the rows. Anywhere else, as in an export, it returns its argument.

    Args:
        tensor: A tensor whose first axis is the rows, or a list, tuple or dict of them.

    Returns:
        The same, for the global batch.

    Raises:
        Nothing of its own. A step that cannot be split among the workers runs whole.

    Example:
        >>> def in_batch_loss(users, items):
        ...     scores = ops.matmul(tk.all_gather(users), ops.transpose(tk.all_gather(items)))
        ...     return -ops.mean(ops.diagonal(ops.log_softmax(scores)))
    """
    batch = CURRENT_BATCH.get()
    return batch.whole(tensor) if batch and batch.is_current else tensor
