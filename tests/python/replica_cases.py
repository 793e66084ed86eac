"""What test_replicas.py runs under mpirun, and in one process: replica_cases.py FUNCTION..."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
from support import graph, images, linear, model, node, normal, small_cnn

import onnxgrad as og

RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
SIZE = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))


def network(seed=0):
    """No gradient reaches `unused` unless the loss reads `side`."""
    nodes = [
        node("Conv", "x,conv", "a"),
        node("Tanh", "a", "b"),
        node("Flatten", "b", "c"),
        node("Gemm", "c,fc,bias"),
        node("MatMul", "c,unused", "side"),
    ]
    shapes = {"conv": (5, 2, 3, 3), "fc": (80, 3), "bias": (3,), "unused": (80, 2)}
    weights = {name: 0.2 * normal(*shape, seed=seed) for name, shape in shapes.items()}
    outputs = {"y": ["n", 3], "side": ["n", 2]}
    return og.load(model(nodes, weights, inputs={"x": ["n", 2, 6, 6]}, outputs=outputs))


def trainer_for(loaded=None, shard=False, **options):
    """Only rank 0 has the right weights."""
    return og.Trainer(
        loaded or network(RANK), distributed=SIZE > 1, shard_optimizer=shard and SIZE > 1, **options
    )


# With 21 held out, the last batch has one sample, and the replicas differ in their valid labels.
DATA = images(70) | {"targets": normal(70, 2)}
DATA["labels"][::5] = -100
SETTINGS = {
    "adamw": {"optimizer": og.AdamW(0.01, weight_decay=0.5)},
    "sgd": {"optimizer": og.SGD(og.Cosine(0.1), momentum=0.9, groups={"bias": {"lr": 0.5}})},
    "clip": {"optimizer": og.SGD(0.3), "clip_norm": 0.2},
    "accumulate": {"optimizer": og.SGD(0.1, momentum=0.5), "accumulate": 3},
    "sum": {"loss": [(1, "cross_entropy"), (0.3, og.MSE(output="side", labels="targets"))]},
    "lamb": {"optimizer": og.LAMB(0.01), "clip_norm": 0.2, "trainable": ["fc"]},
    "muon": {"optimizer": og.Muon(0.01, ns_steps=0)},
    "smooth": {"loss": og.CrossEntropy(weight=[0, 1, 5], label_smoothing=0.1), "accumulate": 2},
    "lora": {"lora": og.LoRA(2), "optimizer": og.SGD(0.1)},
    "memory": {"memory_limit": 2**23, "optimizer": og.SGD(0.1)},
    "fp16": {
        "precision": "fp16",
        "loss_scale": og.AutoLossScale(2**19),
        "optimizer": og.SGD(0.1),
        "clip_norm": 1,
        "accumulate": 2,
    },
}


def defaults():
    """Raw columns, a backbone, and a first checkpoint that has to bring both edits along."""
    nodes = [node("MatMul", "x,w", "a"), node("Tanh", "a")]
    source = model(nodes, {"w": normal(3, 16) / 4}, inputs={"x": ["n", 3]})
    data = {"x": 100 + 30 * normal(90, 3), "labels": normal(90, 3).argmax(1)}
    first, second = (trainer_for(og.load(source), shard=True) for _ in range(2))
    first.fit(data, epochs=3, progress=False, checkpoint="defaults.safetensors")
    second.restore("defaults.safetensors")
    second.step({"x": data["x"][RANK:12:SIZE], "labels": data["labels"][RANK:12:SIZE]})
    return dict(second.model.state)


def fits():
    found = {}
    for name, options in SETTINGS.items():
        for shard in False, True:
            trainer = trainer_for(shard=shard, **options)
            history = trainer.fit(DATA, epochs=4, batch_size=16, validation=0.3, progress=False)
            counts = trainer.steps, trainer.skipped_steps, trainer.loss_scale
            found[name, shard] = dict(trainer.model.state), history, counts, trainer.optimizer_bytes
    return found


def own_part(data, sizes):
    rows = slice(sum(sizes[:RANK]), sum(sizes[: RANK + 1]) if SIZE > 1 else sum(sizes))
    return {name: array[rows] for name, array in data.items()}


def steps():
    """On batches of their own, of which one is empty."""
    trainer = trainer_for(**SETTINGS["sum"], optimizer=og.SGD(0.1))
    batch = own_part(DATA, [0, 11, 2])
    found = trainer.gradients(batch)
    found["loss"] = trainer.step(batch)
    trainer.step({"x": batch["x"]}, output_gradients={"side": batch["targets"]})
    found["evaluated"] = trainer.evaluate([batch])["loss"]
    smooth = trainer_for(**SETTINGS["smooth"])
    found |= {f"smooth {k}": v for k, v in smooth.gradients(own_part(images(3), [1, 1, 1])).items()}
    # Replica 0 runs out first.
    trainer.fit([own_part(DATA, [3, 4, 5])] + [batch] * (RANK > 0 or SIZE == 1), epochs=2)
    return found | {f"then {name}": value for name, value in trainer.model.state.items()}


def branches():
    """Each replica reaches another weight."""
    sides = {
        f"{name}_branch": graph([node("MatMul", f"x,{name}", name + "_y")], {}, {name + "_y": None})
        for name in ("then", "else")
    }
    nodes = [node("ReduceSum", "x", "s"), node("Greater", "s,zero", "c"), node("If", "c", **sides)]
    weights = {"then": np.ones((1, 1), "f"), "else": np.ones((1, 1), "f"), "zero": np.float32(0)}
    trainer = trainer_for(og.load(model(nodes, weights)), loss="mse", optimizer=og.SGD(0.25))
    for x in [1, -2, 3][RANK], [-1, 2, -3][RANK]:
        trainer.step({"x": [[x / 4]], "labels": [[0.0]]})
    return {name: value.item() for name, value in trainer.model.state.items()}


def statistics_and_dropout():
    trainer = trainer_for(og.load(small_cnn()))
    trainer.step(own_part(images(12), [2, 4, 6]))
    nodes = [node("Mul", "x,w", "a"), node("Dropout", "a")]
    dropping = trainer_for(og.load(model(nodes, {"w": np.ones(300, "f")})), loss=og.Output("y"))
    kept = dropping.gradients({"x": np.ones((1, 300))})["w"]
    return dict(trainer.model.state), len(set(kept.round(6)))


class Stop(Exception):
    pass


def stopping(after):
    for _ in range(after):
        yield own_part(DATA, [3, 4, 5])
    if RANK == SIZE - 1:
        raise Stop
    yield own_part(DATA, [3, 4, 5])


def checkpoints():
    """One replica stops part way through an update."""
    trainer = trainer_for(shard=True, accumulate=2)
    return error_of(lambda: trainer.fit(stopping(3), checkpoint=f"of{SIZE}.safetensors"))


def resumed():
    trainer = trainer_for(network(7), shard=True, accumulate=2)
    trainer.restore(os.environ["CHECKPOINT"])
    trainer.fit([own_part(DATA, [7, 5])] * 6)
    trainer.export(f"by{RANK}.onnx")
    return dict(trainer.model.state)


def error_of(work):
    try:
        work()
    except (og.Error, Stop) as error:
        return f"{type(error).__name__}: {error}"


def wide_network(seed=0):
    """Its matrices are large enough to be sharded, and one is tied to the embedding."""
    nodes = [
        node("Gather", "table,x", "a"),
        node("Gemm", "a,w,bias", "b"),
        node("Tanh", "b", "c"),
        node("MatMul", "c,v", "d"),
        node("MatMul", "d,copy"),
    ]
    shapes = {"table": (301, 260), "w": (260, 517), "bias": (517,), "v": (517, 260)}
    weights = {name: normal(*shape, seed=seed) / 16 for name, shape in shapes.items()}
    weights["copy"] = weights["table"].T
    return og.load(
        model(nodes, weights, inputs={"x": (np.int64, ["n"])}, outputs={"y": ["n", 301]})
    )


TOKENS = {"x": np.arange(41) * 7, "labels": np.arange(41) * 5}
SHARDED_SETTINGS = {
    "adamw": {"optimizer": og.AdamW(1e-3, eps=1e-4)},
    "accumulate": {"optimizer": og.SGD(0.1, momentum=0.5), "accumulate": 2, "clip_norm": 0.2},
    "lamb": {"optimizer": og.LAMB(0.01, eps=1e-4), "frozen": ["w"]},
    "bf16": {"optimizer": og.SGD(0.1, momentum=0.5), "weights": "bf16", "optimizer_state": "bf16"},
}


def sharded_trainer(loaded, name):
    return og.Trainer(
        loaded, distributed=SIZE > 1, shard_weights=SIZE > 1, **SHARDED_SETTINGS[name]
    )


def sharded_fits():
    """The last batch has one sample, so the other replicas run no program for it."""
    states = {}
    for name in SHARDED_SETTINGS:
        trainer = sharded_trainer(wide_network(RANK), name)
        trainer.fit(TOKENS, epochs=2, batch_size=10, keep_best=True, progress=False)
        trainer.export(f"{name}{SIZE}.onnx")
        states[name] = dict(trainer.model.state)
    return states


def own_tokens(first):
    return {name: array[first : first + 12][RANK::SIZE] for name, array in TOKENS.items()}


def sharded_start():
    """It ends part way through an update, after an assignment and another trainer's step."""
    trainer = sharded_trainer(wide_network(), "accumulate")
    for first in 0, 5:
        trainer.step(own_tokens(first))
    sharded_trainer(trainer.model, "lamb").step(own_tokens(9))
    trainer.model.parameters["v"] = trainer.model.parameters["v"] * 2
    trainer.step(own_tokens(20))
    trainer.save(f"start{SIZE}.safetensors")
    return error_of(lambda: og.Trainer(trainer.model).step(TOKENS))


def sharded_end():
    trainer = sharded_trainer(wide_network(), "accumulate")
    trainer.restore(os.environ["CHECKPOINT"])
    trainer.step(own_tokens(25))
    return dict(trainer.model.state)


def mistakes():
    trainer = trainer_for(og.load(small_cnn()))
    before = dict(trainer.model.state)
    batch = images(4)
    found = {
        "model": lambda: trainer_for(og.load(small_cnn(RANK))),
        "lr": lambda: trainer_for(optimizer=og.SGD(RANK + 1)),
        "loss": lambda: trainer_for(loss=og.CrossEntropy(label_smoothing=RANK / 10)),
        "epochs": lambda: trainer.fit(batch, epochs=RANK + 1),
        "data": lambda: trainer.fit(images(4, RANK)),
        "label": lambda: trainer.step(batch | {"labels": batch["labels"] + 7 * RANK}),
        "input": lambda: trainer.step({"labels": [0]} if RANK else batch),
        "auto": lambda: trainer_for(og.load(linear(1, 1))).step(
            {"x": [[1]], "labels": [[1.0 if RANK else 1]]}
        ),
        "call": lambda: trainer.evaluate(batch) if RANK else trainer.step(batch),
        "path": lambda: trainer.fit(batch, checkpoint="missing/run.safetensors"),
    }
    found = {name: error_of(work) for name, work in found.items()}
    found["unchanged"] = all((trainer.model.state[k] == v).all() for k, v in before.items())
    found["goes on"] = trainer.step(batch) > 0
    found["exit"] = None if RANK else error_of(lambda: trainer.step(batch))
    return found


if __name__ == "__main__":
    results = {name: globals()[name]() for name in sys.argv[1:]}
    Path(f"rank{RANK}.pickle").write_bytes(pickle.dumps(results))
