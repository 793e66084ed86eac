"""Short texts on a few topics, from Debian's package `fortunes`."""

from pathlib import Path

import numpy as np

FOLDER = Path("/usr/share/games/fortunes")
TOPICS = ["computers", "food", "law", "politics", "science", "sports", "work", "education"]

Samples = list[tuple[str, int]]


def load(each: int = 140) -> tuple[Samples, Samples]:
    """Pairs of a text and the number of its topic: to train on, and held out."""
    samples = [
        (" ".join(text.split()), number)
        for number, topic in enumerate(TOPICS)
        for text in (FOLDER / topic).read_text(errors="replace").split("\n%\n")[:each]
    ]
    samples = [samples[i] for i in np.random.default_rng(0).permutation(len(samples))]
    return samples[len(samples) // 4 :], samples[: len(samples) // 4]
