"""Federated averaging: federated.py MODEL OUTPUT CLIENT.npz...

Each client trains its own copy on its own data, and only weights leave it.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

import onnxgrad as og

ROUNDS = 10
State = dict[str, NDArray[Any]]


class Client:
    def __init__(self, model: str, data: str, seed: int) -> None:
        self.data = data
        self.samples = len(np.load(data)["labels"])
        self.trainer = og.Trainer(og.load(model), optimizer=og.SGD(0.05, momentum=0.9), seed=seed)

    def train(self, state: State) -> tuple[State, float]:
        self.trainer.model.state = state
        self.trainer.reset()  # The momentum was for the weights that have just been replaced.
        history = self.trainer.fit(self.data, batch_size=16, progress=False)
        return dict(self.trainer.model.state), history[-1]["loss"]


def main(source: str, output: str, *files: str) -> None:
    server = og.load(source)
    clients = [Client(source, file, seed) for seed, file in enumerate(files)]
    shares = [client.samples for client in clients]
    for number in range(1, ROUNDS + 1):
        states, losses = zip(*(client.train(dict(server.state)) for client in clients), strict=True)
        server.state = {
            name: np.average([state[name] for state in states], 0, shares) for name in server.state
        }
        print(f"round {number}: loss {np.average(losses, weights=shares):.4f}")
    og.Trainer(server).export(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
