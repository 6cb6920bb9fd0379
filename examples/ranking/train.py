"""Trains a list-wise ranker on what prepare.py wrote, exports it, and compares it with simple orders.

    python examples/ranking/train.py --data-dir FOLDER --model-dir RUN

Run it again with a higher --max-steps to continue from the last checkpoint.
"""

import argparse
from collections import defaultdict
from functools import partial

import numpy as np
from network import CATEGORIES, NO_RATING, build
from sklearn.metrics import ndcg_score

import tensorkiln as tk


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", required=True, help="prepare.py's --output-dir")
    parser.add_argument(
        "--model-dir", help="keeps the checkpoints and the export; by default nothing is kept"
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64, help="lists in a step, over all workers")
    parser.add_argument("--max-steps", type=int, default=402, help="67 are an epoch of ml-latest-small")
    parser.add_argument("--check-steps", type=int, default=67, help="between checkpoints and evaluations")
    parser.add_argument("--learning-rate", type=float, default=0.001)
    parser.add_argument("--ema-decay", type=float, default=0.98, help="0 turns the averaging off")
    parser.add_argument("--embedding-file", help="word2vec or GloVe text, which every worker can read")
    parser.add_argument("--embedding-size", type=int, default=32)
    parser.add_argument("--lstm-size", type=int, default=32)
    parser.add_argument("--hidden-sizes", type=int, nargs="+", default=[256, 128, 64])
    parser.add_argument("--dropout", type=float, default=0.1)
    return parser.parse_args()


def report(export_dir: str, data_dir: str) -> None:
    """Scores the held-out lists with the export. The other orders know only the training ratings."""
    train = tk.read_tfrecords(f"{data_dir}/train").select(["item_id", "item_relevance"]).to_pydict()
    films, ratings = (np.concatenate(column) for column in train.values())
    by_film = defaultdict(list)
    for film, rating in zip(films, ratings, strict=True):
        by_film[film].append(rating)
    prior = [ratings.mean()] * 5  # keeps a film with one rating near the mean of all

    orders = {
        "a random order": lambda row: [0] * len(row["item_id"]),  # ties count as the mean over their orders
        "popularity": lambda row: [len(by_film[film]) for film in row["item_id"]],
        "mean rating": lambda row: [np.mean(by_film[film] + prior) for film in row["item_id"]],
        "the model": lambda row: row["prediction"],
    }
    held_out = tk.predict(export_dir, tk.read_tfrecords(f"{data_dir}/evaluation")).to_pylist()
    for name, scores in orders.items():
        values = [
            ndcg_score([2 ** np.array(row["item_relevance"]) - 1], [scores(row)], k=10) for row in held_out
        ]
        print(f"NDCG@10 of {name}: {np.mean(values):.4f}")


def main() -> None:
    flags = parse_flags()
    vocabularies = {
        name: tk.vocabulary(f"{flags.data_dir}/vocabularies/item_{name}_voc_file")
        for name in ("title", *CATEGORIES)
    }
    chosen = ("embedding_file", "embedding_size", "lstm_size", "hidden_sizes", "dropout", "learning_rate")
    train, evaluation = f"{flags.data_dir}/train", f"{flags.data_dir}/evaluation"

    result = tk.fit(
        partial(build, vocabularies, **{name: getattr(flags, name) for name in chosen}),
        train,
        label="item_relevance",
        pad={"item_relevance": NO_RATING, "history_item_relevance": NO_RATING},
        validation={"train": train, "evaluation": evaluation},
        workers=flags.workers,
        batch_size=flags.batch_size,
        max_steps=flags.max_steps,
        model_dir=flags.model_dir,
        checkpoint_steps=flags.check_steps,
        keep_checkpoints=2,
        evaluate_checkpoints=True,
        ema_decay=flags.ema_decay or None,
    )

    for each in result.evaluations:
        on_train, held_out = each["train_ndcg_at_10"], each["evaluation_ndcg_at_10"]
        print(f"Step {each['step']}: NDCG@10 {on_train:.4f} on train, {held_out:.4f} on evaluation")
    print(f"Exported to {result.export_dir}")
    report(result.export_dir, flags.data_dir)


if __name__ == "__main__":
    main()
