"""All faces take their options from one schema, and Python's names describe themselves."""

import dataclasses
import inspect
import pickle
import re

import numpy as np
import pytest
from support import call, images, small_cnn

import onnxgrad as og

CLASSES = [each for each in vars(og).values() if dataclasses.is_dataclass(each)]
REQUIRED = {"peak": 0.1, "every": 2, "factor": 0.5, "name": "y", "path": "data.csv"}


def public_members():
    for name in og.__all__[:-1]:
        yield name, (owner := getattr(og, name))
        if owner in (og.Model, og.Trainer, og.Symbol, og.ValueInfo):
            yield from ((own, each) for own, each in vars(owner).items() if own[0] != "_")
    yield "Trainer", og.Trainer.__init__


def test_every_public_name_documents_its_arguments():
    for name, member in public_members():
        assert len((member.__doc__ or "").split()) >= 3, name
        if hasattr(member, "__nb_signature__"):
            signature, text, _ = member.__nb_signature__[0]
            assert "object" not in signature.replace("object]", ""), name
            arguments = re.findall(r"(\w+): ", signature)
        else:
            arguments = list(inspect.signature(member).parameters) if member in CLASSES else []
            text = member.__doc__
        assert [each for each in arguments if f"    {each}: " not in text] == [], name


@pytest.mark.parametrize("kind", CLASSES)
def test_options_are_values_that_their_repr_makes_again(kind):
    names = inspect.signature(kind).parameters
    options = kind(**{name: value for name, value in REQUIRED.items() if name in names})
    assert eval(repr(options), vars(og)) == options == pickle.loads(pickle.dumps(options))


def test_options_keep_a_copy_of_what_they_are_given():
    weight, groups = np.float32([1, 2]), {"*": {"lr": 0.5}}
    loss, optimizer = og.CrossEntropy(weight=weight), og.SGD(og.Cosine(1), groups=groups)
    weight[0] = groups["*"]["lr"] = 7
    assert (loss.weight, optimizer.groups, optimizer.lr.peak) == ((1, 2), {"*": {"lr": 0.5}}, 1)


def test_a_model_and_a_trainer_say_what_they_are():
    trainer = og.Trainer(og.load(small_cnn()), optimizer=og.SGD(0.5))
    trainer.step(images(4))
    assert repr(trainer.model).startswith("<Model (x: float32 [batch, 2, 6, 6]) -> (")
    assert repr(trainer).endswith("tensors: loss cross_entropy, lr 0.5, 1 steps>")


def test_a_size_may_be_text_in_python_too():
    def least(limit):
        trainer = og.Trainer(og.load(small_cnn()), memory_limit=limit)
        trainer.step(images(4))
        return trainer.arena_bytes

    assert least("500MiB") == least(500 << 20) == least(5e8)
    with pytest.raises(og.Error, match="memory_limit is too low"):
        least("1kB")
    with pytest.raises(og.Error, match=r'memory_limit must be a size, .* but is "lots"'):
        least("lots")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"accumulate": 0}, "accumulate must be at least 1, but is 0"),
        ({"accumulate": 2.5}, "accumulate must be a whole number"),
        ({"clip_norm": -1}, "clip_norm must be positive, but is -1"),
        ({"precision": "bf61"}, 'there is no precision "bf61"'),
    ],
)
def test_python_and_the_command_refuse_a_value_in_the_same_words(keywords, message):
    with pytest.raises(og.Error, match=message):
        og.Trainer(og.load(small_cnn()), **keywords)
    ((name, value),) = keywords.items()
    line = f"train m.onnx --data d.npz -o t.onnx --{name.replace('_', '-')}={value}"
    assert re.search(message, call(line, 2).stderr)


def test_a_mistyped_keyword_is_a_type_error_with_a_hint():
    with pytest.raises(TypeError, match='Did you mean "batch_size"'):
        og.Trainer(og.load(small_cnn())).fit(images(4), batchsize=2)
