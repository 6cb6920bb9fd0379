"""The examples' data: the real files if TENSORKILN_DATA is set, and synthetic ones of the same form."""

import gzip
import os
import struct
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def real_data():
    if not os.environ.get("TENSORKILN_DATA"):
        pytest.skip("set TENSORKILN_DATA to a folder that holds mnist/, movielens/ and california-housing/")
    return Path(os.environ["TENSORKILN_DATA"]).resolve()


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def write_noisy_patterns(folder):
    random = np.random.default_rng(0)
    patterns = random.random((10, 28, 28)) < 0.2
    for part, count in {"train": 2000, "t10k": 300}.items():
        digits = random.integers(10, size=count)
        flipped = random.random((count, 28, 28)) < 0.1
        write_idx(folder / f"{part}-images-idx3-ubyte.gz", 255 * (patterns[digits] ^ flipped))
        write_idx(folder / f"{part}-labels-idx1-ubyte.gz", digits)


def write_ratings_of_taste(folder):
    """Ratings that only the factors can explain: each user likes half of the films."""
    random = np.random.default_rng(0)
    ratings = 3 + np.outer(random.choice([-1, 1], 100), random.choice([-1.0, 1.0], 150))
    lines = [f"{user + 1},{1000 * film + 7},{rating},0" for (user, film), rating in np.ndenumerate(ratings)]
    text = "\n".join(["userId,movieId,rating,timestamp", *lines, ""])
    (folder / "ratings.csv").write_text(text, newline="\r\n")


USERS, FILMS = 40, 90


def write_movielens(folder):
    """Each user likes the odd or the even films, which only the history tells. Returns their films in order."""
    rng = np.random.default_rng(0)
    titles = [
        f'{n},"{"Odd" if n % 2 else "Even"}, ""Amélie"" {"II " * (n % 3)}(199{n % 7})",Drama'
        for n in range(FILMS)
    ]
    titles[0] = "0,$ (no year),(no genres listed)"
    watched = {user: rng.permutation(FILMS)[: rng.integers(30, FILMS)].tolist() for user in range(USERS)}
    ratings = [
        f"{user},{film},{5.0 if film % 2 == user % 2 else 1.5},{1000 + time}"
        for user, films in watched.items()
        for time, film in enumerate(films)
    ]
    lines = ["userId,movieId,rating,timestamp", *rng.permutation(ratings), ""]
    (folder / "ratings.csv").write_text("\n".join(lines), newline="\r\n")
    (folder / "movies.csv").write_text(
        "\n".join(["movieId,title,genres", *titles, ""]), "utf-8", newline="\r\n"
    )
    return watched
