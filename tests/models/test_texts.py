import dataclasses
import itertools
import threading

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from jaxkern import dispatch
from jaxkern.models import batching, embed, score, texts
from tests.models import pipelines, tiny
from tests.models.pipelines import NORMALIZE, PAIRS, TEXTS, dense, pooling
from tests.oracles import F32, relative_error


@pytest.fixture
def embedder(tmp_path):
    return jk.models.load(pipelines.write_embedder(tmp_path, "prompted"), dtype=F32)


@pytest.fixture
def scorer(tmp_path_factory):
    return jk.models.load(pipelines.write_scorer(tmp_path_factory.mktemp("scorer"), "old key"), F32)


@pytest.fixture
def long_model(tmp_path):
    """With 300 positions, so that its batches have several widths."""
    weights = tiny.tensors()
    name = "bert.embeddings.position_embeddings.weight"
    weights[name] = np.resize(weights[name].ravel()[:1001], (300, 64))
    return jk.models.load(tiny.write(tmp_path, weights=weights, max_position_embeddings=300))


def random_texts(count, longest):
    random = np.random.default_rng(count)
    lengths = np.geomspace(1, longest, count).astype(int)
    return [" ".join(random.choice(tiny.WORDS[4:10], n)) for n in random.permutation(lengths)]


@pytest.mark.parametrize("name", pipelines.EMBEDDERS)
def test_embed_matches_sentence_transformers(tmp_path, name):
    vectors = embed(jk.models.load(pipelines.write_embedder(tmp_path, name), dtype=F32), TEXTS)
    assert type(vectors) is np.ndarray and vectors.dtype == F32
    assert_allclose(vectors, tiny.recorded("embed", name), atol=3e-5)


@pytest.mark.parametrize("name", pipelines.SCORERS)
def test_score_matches_sentence_transformers(tmp_path, name):
    scores = score(jk.models.load(pipelines.write_scorer(tmp_path, name), dtype=F32), PAIRS)
    assert type(scores) is np.ndarray and scores.dtype == F32
    assert_allclose(scores, tiny.recorded("score", name), atol=3e-5, strict=True)


def test_float32_is_not_rounded_to_tf32(scorer):
    with jax.default_matmul_precision(None):
        text = texts._scores.lower(scorer, np.ones((2, 1, 16), np.int32), None).as_text()
        assert text.count("stablehlo.dot_general") == text.count("[HIGHEST, HIGHEST]") > 0
        assert_allclose(score(scorer, PAIRS), tiny.recorded("score", "old key"), atol=3e-5)


@pytest.mark.parametrize(("recipe", "tolerance"), [(None, 0.01), ("int8", 0.015), ("fp8", 0.06)])
@pytest.mark.parametrize("batch_size", [None, 7])
def test_many_texts_of_many_lengths_keep_their_order(
    long_model, monkeypatch, recipe, tolerance, batch_size
):
    monkeypatch.setattr(batching, "_CHUNK_TEXTS", 32)
    given = random_texts(150, 400)
    ids, real, _ = long_model.tokenize(given)
    hidden = jk.models.model.in_dtype(long_model, F32)(ids, real)
    expected = np.asarray(hidden).sum(axis=1) / real.sum(axis=1, keepdims=True)
    model = jk.models.quantize(long_model, recipe) if recipe else long_model
    vectors = embed(model, iter(given), batch_size=batch_size)
    assert max(map(relative_error, vectors, expected)) < 2 * tolerance
    assert relative_error(vectors, expected) < tolerance


@pytest.mark.parametrize("shapes", [texts._FOR_KERNELS, texts._FOR_ACCELERATORS, texts._FOR_CPUS])
def test_a_call_has_one_shape_a_width_and_all_calls_three(long_model, shapes):
    seen, widths = set(), shapes.widths(300)
    for count in (1, 2, 3, 10, 33, 100, 333, 5000):
        columns = batching.chunks("texts", random_texts(count, 400), None)
        batches = list(batching.text_batches(long_model, long_model.tokenizer, columns, shapes))
        assert_array_equal(np.sort(np.concatenate([b.indices for b in batches])), range(count))
        used = {batch.tokens.shape[1:] for batch in batches}
        assert len(used) == len({width for _, width in used})
        seen |= used
    assert len(seen) <= 3 * len(widths)


def test_wide_batches_are_only_for_kernels(kernels, long_model, monkeypatch):
    monkeypatch.setattr(dispatch, "platform_of", lambda _: "cuda")
    monkeypatch.setattr(dispatch, "local_card", lambda: None)
    exact = jk.models.model.in_dtype(long_model, F32)
    quantized = jk.models.quantize(long_model, "int8")
    with jk.plan_for("9.0"):
        assert (
            texts._shapes(quantized, None) == texts._shapes(long_model, None) == texts._FOR_HOPPER
        )
        assert texts._shapes(long_model, "xla") == texts._FOR_ACCELERATORS
        assert texts._shapes(exact, None) == texts._FOR_ACCELERATORS
    with jk.plan_for("8.6"):
        assert texts._shapes(quantized, None) == texts._FOR_KERNELS
        assert texts._shapes(long_model, None) == texts._FOR_ACCELERATORS


def test_it_holds_a_bounded_number_of_unfinished_texts(embedder, monkeypatch):
    monkeypatch.setattr(batching, "_CHUNK_TEXTS", 32)
    read, held, finished = [], [], texts._finished

    def watched(*arguments):
        for done, batch in enumerate(finished(*arguments)):
            held.append(len(read) - 32 * done)
            yield batch

    monkeypatch.setattr(texts, "_finished", watched)
    assert (
        len(embed(embedder, (read.append(i) or "cat" for i in range(5000)), batch_size=32)) == 5000
    )
    assert 64 <= max(held) <= 320


def test_chunks_of_long_texts_are_short():
    assert max(len(c[0]) for c in batching.chunks("texts", ["x" * 100_000] * 200, None)) == 32


def test_only_the_callers_thread_reads_its_texts(embedder, monkeypatch):
    monkeypatch.setattr(batching, "_CHUNK_TEXTS", 32)
    readers = set()
    vectors = embed(embedder, (readers.add(threading.get_ident()) or "cat" for _ in range(300)))
    assert len(vectors) == 300 and readers == {threading.get_ident()}


def test_empty_and_bare_inputs(embedder, scorer):
    assert (embed(embedder, []).shape, score(scorer, []).shape) == ((0, 64), (0,))
    assert embed(embedder, []).dtype == score(scorer, []).dtype == F32
    assert_allclose(
        embed(embedder, TEXTS[0]), tiny.recorded("embed", "prompted")[0], atol=3e-5, strict=True
    )
    for pair in (PAIRS[0], list(PAIRS[0]), np.array(PAIRS[0])):
        assert_allclose(
            score(scorer, pair), tiny.recorded("score", "old key")[0], atol=3e-5, strict=True
        )
    alone = np.asarray(scorer.logits(*scorer.tokenize(TEXTS)))[:, 0]
    assert_allclose(score(scorer, zip(TEXTS)), alone, atol=1e-5)
    assert_allclose(score(scorer, TEXTS[0]), alone[0], atol=1e-5, strict=True)


def test_arrays_of_strings(embedder, scorer):
    assert_array_equal(embed(embedder, np.array(TEXTS)), embed(embedder, TEXTS))
    assert_array_equal(score(scorer, np.array(PAIRS)), score(scorer, PAIRS))


def test_a_text_without_tokens_pools_to_zeros(tmp_path):
    model = jk.models.load(tiny.write(tmp_path, "gpt2"))
    every_mode = jk.models.Pooling((jk.models.Normalize(),), jk.models.pooling.MODES)
    assert not np.any(every_mode(model(tiny.IDS, tiny.IDS < 0), tiny.IDS < 0))


def test_prompts_and_max_length(embedder):
    def plain(text):
        return embed(embedder, text, prompt="")

    assert_array_equal(embed(embedder, "sat"), plain("the cat sat"))
    assert_array_equal(embed(embedder, "mat", prompt_name="passage"), plain("a mat"))
    assert_array_equal(embed(embedder, "mat", prompt="on "), plain("on mat"))
    assert_allclose(embed(embedder, "sat on a mat", max_length=5), plain("the cat sat"), atol=1e-5)
    longer = embed(embedder, "sat " * 30, max_length=16)
    assert_allclose(longer, embedder(np.array([[2, 4, 5, *[6] * 12, 3]]))[0].mean(0), atol=1e-5)


def test_close_scores_of_a_bfloat16_model_are_not_ties(tmp_path):
    model = jk.models.load(pipelines.write_scorer(tmp_path, "sigmoid"))
    pairs = [
        ("the cat", " ".join(words)) for words in itertools.product(tiny.WORDS[4:10], repeat=3)
    ]
    assert len(set(score(model, pairs))) > 0.98 * len(pairs)


def test_a_bar_shows_only_on_long_work(embedder, monkeypatch, capsys):
    monkeypatch.setattr(texts, "_SECONDS_WITHOUT_BAR", 1000)
    embed(embedder, TEXTS)
    monkeypatch.setattr(texts, "_SECONDS_WITHOUT_BAR", 0)
    embed(embedder, TEXTS, progress=False)
    assert not capsys.readouterr().err
    embed(embedder, TEXTS)
    assert f"/{len(TEXTS)}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (["a"] * 5000 + [None], {}, "got NoneType at index 5000"),
        ([("a", "b")], {}, "got tuple at index 0"),
        (["a", "\udc80"], {}, "broken Unicode at index 1"),
        (b"cat", {}, "got bytes"),
        ({"text": ["cat"]}, {}, "got dict"),
        (None, {}, "got NoneType"),
        ("a", {"max_length": 17}, "only 16 positions"),
        ("a", {"max_length": 2}, "2 special tokens"),
        ("a", {"batch_size": 0}, "batch_size must be at least 1"),
        ("a", {"prompt": 3}, "prompt must"),
        ("a", {"prompt_name": "document"}, r"\['query', 'passage'\], got 'document'"),
        ("a", {"prompt_name": "query", "prompt": "a"}, "not both"),
    ],
)
def test_what_embed_refuses(embedder, given, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        embed(embedder, given, **options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["a", "b", "c"], r"\(text, text\).* got str at index 0"),
        ([("a", "b"), ("a", "b", "c")], "got 3 texts at index 1"),
        ([("a", "b"), "ab"], "got str at index 1"),
        ([("a", float("nan"))], "got float at index 0"),
    ],
)
def test_what_score_refuses(scorer, given, message):
    with pytest.raises(TypeError, match=message):
        score(scorer, given)


def test_score_needs_a_sequence_classifier(embedder):
    with pytest.raises(ValueError, match="needs a sequence classifier"):
        score(embedder, PAIRS)
    with pytest.raises(ValueError, match="no head"):
        score(dataclasses.replace(embedder, head=None), PAIRS)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([pooling(), ("LSTM", None, None)], "module 2 in modules.json is 'LSTM'"),
        ([pooling(), ("custom.Normalize", None, None)], "'custom.Normalize'"),
        ([dense(64, 8), pooling()], "module 1 in modules.json is 'Dense'"),
        ([], "no Pooling module"),
        ([("Pooling", None, None)], "1_Pooling has no config.json"),
        ([pooling(pooling_mode="median")], "pooling mode must be.*'median'"),
        ([pooling(), dense(64, 8, "Mish")], "activation must be.*Mish"),
        ([pooling(), dense(64, 64, use_residual=True)], "use_residual"),
        ([pooling(), dense(32, 8)], r"linear.weight must have shape \(8, 64\)"),
        ([pooling(), (*dense(64, 8)[:2], None), NORMALIZE], "2_Dense has no model.*pickle"),
    ],
)
def test_a_module_that_would_change_the_result(tmp_path, modules, message):
    model = jk.models.load(pipelines.add_modules(tiny.write(tmp_path), modules))
    with pytest.raises(ValueError, match=message):
        embed(model, TEXTS)


def test_a_truncated_module_stops_the_load(tmp_path):
    path = pipelines.write_embedder(tmp_path, "dense") / "2_Dense/model.safetensors"
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"2_Dense.*truncated"):
        jk.models.load(tmp_path)


def test_a_transformer_in_a_folder_of_its_own(tmp_path):
    (inner := tmp_path / "0_Transformer").mkdir()
    (tiny.write(inner) / "sentence_distilbert_config.json").write_text('{"max_seq_length": 12}')
    pipelines.add_modules(tmp_path, *pipelines.EMBEDDERS["normalized"], transformer=inner.name)
    vectors = embed(jk.models.load(tmp_path, dtype=F32), TEXTS)
    assert_allclose(vectors, tiny.recorded("embed", "normalized"), atol=3e-5)


@pytest.mark.parametrize("name", ["modules.json", "sentence_bert_config.json"])
def test_a_broken_link_is_not_taken_for_no_file(tmp_path, name):
    (pipelines.write_embedder(tmp_path, "dense") / name).unlink()
    (tmp_path / name).symlink_to("blobs/missing")
    with pytest.raises(ValueError, match=f"{name} is a broken link"):
        jk.models.load(tmp_path)


def test_modules_that_lost_their_list_are_not_left_out(tmp_path):
    (pipelines.write_embedder(tmp_path, "normalized") / "modules.json").unlink()
    with pytest.raises(ValueError, match=r"no modules\.json"):
        embed(jk.models.load(tmp_path), TEXTS)


def test_an_unknown_activation_stops_only_score(tmp_path):
    setting = {"activation_fn": "torch.nn.Softplus"}
    model = jk.models.load(tiny.write_classifier(tmp_path, sentence_transformers=setting))
    assert model.logits(tiny.IDS).shape == (4, 3)
    with pytest.raises(ValueError, match="Softplus"):
        score(model, PAIRS)


def test_an_error_leaves_no_threads(embedder):
    before = threading.active_count()
    with pytest.raises(ValueError, match="implementation") as kept:
        embed(embedder, ["a cat"] * 20_000, progress=False, implementation="tpu")
    assert kept.traceback and threading.active_count() == before
