"""GroupQueryAttention, against ONNX Runtime and finite differences."""

import numpy as np
import pytest
from support import assert_close, assert_gradients, is_float, needs_runtime, normal, reference
from test_operators import single

import onnxgrad as og

HEADS, GROUPS, WIDTH = 4, 2, 32
PLACES = "q k v past_k past_v last total cos sin positions bias sink"
PLACES += " k_scale v_scale q_norm k_norm fresh"


def attention(lengths, tokens, held=0, total=None, *, packed=False, outputs=3, **options):
    """A node and its inputs, for samples of these `lengths`. `options` may name inputs too."""
    batch = len(lengths)
    q, k, v = (
        normal(batch, tokens, n * WIDTH, seed=i) for i, n in enumerate([HEADS, GROUPS, GROUPS])
    )
    given = {"q": np.concatenate([q, k, v], 2)} if packed else {"q": q, "k": k, "v": v}
    if held is not None:
        given["past_k"], given["past_v"] = normal(2, batch, GROUPS, held, WIDTH)
    given["last"] = np.int32(lengths) - 1
    given["total"] = np.int32(total or max(*lengths, tokens))
    if turned := options.pop("turned", 0):
        angles = normal(24, turned // 2)
        given |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        options["do_rotary"] = 1
    inputs = [options.pop(name, given.get(name)) for name in PLACES.split()]
    while inputs[-1] is None:
        inputs.pop()
    names = ("y", "keys", "values", "scores")[:outputs]
    options = {"num_heads": HEADS, "kv_num_heads": GROUPS} | options
    return single("com.microsoft.GroupQueryAttention", inputs, names, **options)


def compare(source, given, cached, loaded=None):
    """`cached` counts each sample's rows in the present cache. The padding is unspecified."""
    found, wanted = (loaded or og.load(source)).run(given), reference(source, given)
    for (name, x), y in zip(found.items(), wanted, strict=True):
        assert x.shape == y.shape
        for sample, count in enumerate(cached):
            rows = count if name in ("keys", "values") else given["x5"][sample] + 1
            assert_close(x[sample, ..., :rows, :], y[sample, ..., :rows, :], 2e-5)


STEPS = {
    "a prompt": ([5, 5], 5),
    "no past": ([5], 5, None),
    "a padded prompt": ([7, 2, 5], 7),
    "the next token": ([7], 1, 6),
    "the next tokens of a padded batch": ([7, 3, 5], 1, 6),
    "a second prompt": ([9], 3, 6),
    "a prompt into a cache of fixed size": ([5, 3], 5, 12),
    "a token into a cache of fixed size": ([6, 4], 1, 12),
}
FORMS = {
    "plain": {},
    "packed and rotary": {"packed": True, "turned": WIDTH, "scale": 0.3},
    "partly rotary": {"turned": WIDTH // 2, "rotary_interleaved": 1},
    "local": {"local_window_size": 3},
    "capped": {"softcap": 1.5, "local_window_size": 4},
    "smooth": {"smooth_softmax": 1},
    "sinks": {"sink": normal(HEADS), "softcap": 2.0},
    "bidirectional": {"causal": 0},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("step", STEPS)
def test_results_and_gradients(step, form):
    source, given = attention(*STEPS[step], **FORMS[form])
    compare(source, given, STEPS[step][0])
    if "padded" in step:
        wrt = [k for k, v in given.items() if is_float(v) and v.size and k not in ("x7", "x8")]
        assert_gradients(source, given, wrt)


@pytest.mark.parametrize(("lengths", "tokens", "held"), [([5, 5], 5, 0), ([7, 7], 1, 6)])
@pytest.mark.parametrize("stage", [1, 2])
def test_positions_a_bias_and_the_scores(lengths, tokens, held, stage):
    source, given = attention(
        lengths,
        tokens,
        held,
        turned=WIDTH,
        positions=np.array([[3], [9]]) + 2 * np.arange(tokens),
        bias=normal(1, HEADS, tokens, lengths[0]),
        softcap=3.0,
        qk_output=stage,
        outputs=4,
    )
    compare(source, given, lengths)
    assert_gradients(source, given, ["x0", "x10"])


@pytest.mark.parametrize("capacity", [4, 6])
@pytest.mark.parametrize(("lengths", "tokens"), [([3], 3), ([9], 9), ([14], 5), ([4, 7, 12], 1)])
def test_a_sliding_window_cache(capacity, lengths, tokens):
    options = {"local_window_size": 4, "sliding_window_cache": 1, "turned": WIDTH}
    step = capacity - 3
    cached = [n if n <= capacity else n + (capacity - n) // step * step for n in lengths]
    compare(*attention(lengths, tokens, capacity, **options), cached)


@needs_runtime
def test_chunks_of_their_own_lengths():
    lengths, fresh = [9, 2, 6], np.int32([4, 2, 1])
    source, given = attention(lengths, 4, 12, 12, fresh=fresh, turned=WIDTH)
    found, wanted = og.load(source).run(given), reference(source, given)
    for i, count in enumerate(fresh):
        assert_close(found["y"][i, :count], wanted[0][i, :count])
        assert_close(found["keys"][i, :, : lengths[i]], wanted[1][i, :, : lengths[i]])


def test_a_layer_that_shares_anothers_cache():
    none = normal(1, 0, GROUPS * WIDTH)
    compare(*attention([6], 1, 6, k=none, v=none, turned=WIDTH), [6])


def test_norms_of_queries_and_keys():
    q_norm, k_norm = normal(2, WIDTH)
    source, given = attention([5], 5, turned=WIDTH, q_norm=q_norm, k_norm=k_norm)
    plain, normalized = attention([5], 5, turned=WIDTH)
    for name, scale in (("x0", q_norm), ("x1", k_norm)):
        x = given[name].reshape(1, 5, -1, WIDTH)
        normalized[name] = (x / np.sqrt(np.mean(x * x, 3, keepdims=True)) * scale).reshape(1, 5, -1)
    assert_close(og.load(source).run(given)["y"], reference(plain, normalized)[0])
    assert_gradients(source, given, ["x0", "x14", "x15"])


@pytest.mark.parametrize(("tokens", "held"), [(6, 0), (1, 12)])
def test_one_fused_program_serves_all_lengths(tokens, held, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXGRAD_DUMP", str(tmp_path))
    options = {"turned": WIDTH, "local_window_size": 3}
    loaded = og.load(attention([6, 6], tokens, held, **options)[0])
    for lengths in ([6, 6], [2, 6], [3, 1]):
        compare(*attention(lengths, tokens, held, **options), lengths, loaded)
    (program,) = tmp_path.glob("*-kernels.txt")
    assert "attention" in program.read_text().lower().replace("groupqueryattention", "")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([9], 1, 4), {}, "8 past tokens, which the past cache does not hold"),
        (([9], 5, 0, 5), {}, "a length of 9"),
        (([5], 5, 0, 3), {}, "less than the 5 new tokens"),
        (([30], 30), {"turned": WIDTH}, "index 24 is out of range"),
        (([5], 5), {"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        (([5], 5), {"kv_num_heads": 0}, "must be positive"),
        (([5], 5), {"last": np.int32([4, 4])}, "for each of 1 samples"),
    ],
)
def test_refusals(arguments, options, message):
    source, given = attention(*arguments, **options)
    with pytest.raises(og.Error, match=message):
        og.load(source).run(given)
