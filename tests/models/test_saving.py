import dataclasses
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxkern as jk
from jaxkern.models import embed, load, save, score
from tests.models import pipelines, tiny
from tests.models.pipelines import PAIRS, TEXTS
from tests.oracles import BF16, F32, INT4, INT8, exact, relative_error

FILE = "jaxkern.safetensors"
SAVED = Path(__file__).with_name("saved")
INT4_WEIGHTS = jk.Recipe(jk.Format(INT4, group_size=32, symmetric=False), embedding=INT4)
RECIPES = {
    "floats": None,
    "fp8": "fp8",
    "int8": "int8",
    "mixed": "mixed",
    "int4": INT4_WEIGHTS,
    "static": jk.Recipe(INT8, jk.Format(INT8, scale=0.05), residual=INT8, layers={1: "fp8"}),
}


@pytest.fixture
def model(tmp_path_factory):
    return load(pipelines.write_embedder(tmp_path_factory.mktemp("source"), "deep"))


def assert_identical(got, expected):
    (leaves, tree), (other_leaves, other_tree) = map(jax.tree.flatten, (got, expected))
    assert tree == other_tree
    for a, b in zip(leaves, other_leaves, strict=True):
        assert_array_equal(np.asarray(a).astype(F32), np.asarray(b).astype(F32), strict=True)
        assert jnp.result_type(a) == jnp.result_type(b)


def rewrite(path, change):
    with safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), load_file(path)
    change(metadata, tensors)
    save_file(tensors, path, metadata)


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_is_read_back_gives_the_same_bits(model, tmp_path, recipe):
    if RECIPES[recipe]:
        model = jk.models.quantize(model, RECIPES[recipe], calibration=TEXTS)
    save(model, tmp_path / "new" / "folder")
    loaded = load(tmp_path / "new" / "folder")
    assert_identical(loaded, model)
    assert_array_equal(embed(loaded, TEXTS), embed(model, TEXTS))
    assert_array_equal(loaded.logits(tiny.IDS), model.logits(tiny.IDS))


@pytest.mark.parametrize("task", tiny.TASKS[:2])
@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_every_architecture_and_head(tmp_path, architecture, task):
    model = load(tiny.write_classifier(tmp_path, architecture, task), jnp.float16, BF16)
    save(model, tmp_path / "saved")
    assert_identical(load(tmp_path / "saved"), model)


def test_why_a_part_is_missing_is_kept_without_local_paths(tmp_path):
    save(
        load(pipelines.add_modules(tiny.write(tmp_path), [("Pooling", None, None)])), tmp_path / "a"
    )
    assert tmp_path.name.encode() not in (tmp_path / "a" / FILE).read_bytes()
    with pytest.raises(ValueError, match=r"1_Pooling has no config\.json"):
        embed(load(tmp_path / "a"), TEXTS)


def test_int4_takes_half_a_byte_and_views_are_stored_by_value(model, tmp_path):
    codes = (np.arange(63 * 11) % 16 - 8).reshape(63, 11).astype(INT4).T
    words = jk.qarray.assemble(codes, np.ones((11, 1), F32))
    model = dataclasses.replace(
        model, words=words, positions=np.asfortranarray(model.positions)[::-1]
    )
    save(model, tmp_path)
    assert load_file(tmp_path / FILE)["model.words.qvalue"].nbytes == (63 * 11 + 1) // 2
    assert_identical(load(tmp_path), model)


def test_numpy_scalars_in_static_fields(model, tmp_path):
    tokenizer = dataclasses.replace(model.tokenizer, max_length=np.int64(8))
    head = dataclasses.replace(model.head, labels=tuple(np.array(["a"])))
    save(dataclasses.replace(model, tokenizer=tokenizer, head=head), tmp_path)
    loaded = load(tmp_path)
    assert (type(loaded.tokenizer.max_length), loaded.head.labels) == (int, ("a",))


@pytest.mark.parametrize("architecture", ["bert", "gpt2"])
def test_a_saved_model_changes_dtype_as_its_checkpoint_does(tmp_path, architecture):
    save(load(tiny.write(tmp_path, architecture), F32), tmp_path / "saved")
    assert_identical(load(tmp_path / "saved", BF16), load(tmp_path))


def test_a_saved_model_in_other_dtypes(model, tmp_path):
    save(model, tmp_path)
    assert_allclose(embed(load(tmp_path, F32), TEXTS), tiny.recorded("embed", "deep"), atol=3e-5)
    assert all(x.dtype == BF16 for x in jax.tree.leaves(load(tmp_path, param_dtype=BF16)))
    save(quantized := jk.models.quantize(model, "int8"), tmp_path)
    assert_identical(load(tmp_path, BF16, F32), quantized)
    with pytest.raises(ValueError, match="quantized with dtype bfloat16"):
        load(tmp_path, F32)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_an_interrupted_save_leaves_the_earlier_one(model, tmp_path, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    save(model, tmp_path)
    monkeypatch.setattr(os, step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(jk.models.quantize(model, "int8"), tmp_path)
    assert os.listdir(tmp_path) == [FILE]
    assert_identical(load(tmp_path), model)


def test_other_files_stay(model, tmp_path):
    for name in ("README.md", "config.json", "tokenizer.json"):
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        save(model, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir() if path.name != FILE] == ["mine"] * 3
    assert (tmp_path / FILE).stat().st_mode == (tmp_path / "README.md").stat().st_mode
    assert_identical(load(tmp_path), model)


@pytest.mark.parametrize(
    "occupy",
    [
        tiny.write,
        lambda folder: (folder / FILE).write_text("mine"),
        lambda folder: save_file({"mine": np.ones(1)}, folder / FILE),
        lambda folder: save_file({}, folder / FILE, {"format": "jaxkern", "format_version": "9"}),
    ],
)
def test_it_neither_replaces_nor_hides_what_it_did_not_write(model, tmp_path, occupy):
    occupy(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError):
        save(model, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_checkpoint_written_over_a_save_is_not_passed_over(model, tmp_path):
    save(model, tmp_path)
    with pytest.raises(ValueError, match="two models"):
        load(tiny.write(tmp_path))


def test_what_cannot_be_saved_writes_nothing(model, tmp_path):
    with pytest.raises(TypeError, match=r"model\.head is a dict"):
        save(dataclasses.replace(model, head={"weight": model.words}), tmp_path)
    assert not os.listdir(tmp_path)


def replaced(old, new):
    return lambda metadata, _: metadata.update(model=metadata["model"].replace(old, new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata, _: metadata.update(format_version="2"), "format version 2.*upgrade"),
        (lambda metadata, _: metadata.pop("format"), "not written by"),
        (lambda _, tensors: tensors.pop("model.positions"), "model.positions"),
        (replaced('"Norm"', '"Rotary"'), "does not know Rotary"),
        (replaced('"rms"', '"gated"'), "Block has no gated"),
        (replaced('"num_heads":2,', ""), "Block lacks its num_heads"),
    ],
)
def test_a_file_that_it_cannot_read(model, tmp_path, change, message):
    save(model, tmp_path)
    rewrite(tmp_path / FILE, change)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_field_that_an_earlier_file_lacks_takes_its_default(model, tmp_path):
    save(model, tmp_path)
    rewrite(tmp_path / FILE, replaced('"rms":false,', ""))
    assert_identical(load(tmp_path), model)


def test_a_truncated_file(model, tmp_path):
    save(model, tmp_path)
    os.truncate(tmp_path / FILE, (tmp_path / FILE).stat().st_size - 1)
    with pytest.raises(ValueError, match="truncated"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["1/embedder", "1/scorer"])
def test_files_of_every_format_version_open_whole(name):
    """Between them they have every class and dtype that a file can hold."""
    model, expected = load(SAVED / name), json.loads((SAVED / name / "results.json").read_text())
    calls = {
        "embed": lambda: embed(model, TEXTS, implementation="xla"),
        "score": lambda: score(model, PAIRS, implementation="xla"),
        "logits": lambda: model.logits(tiny.IDS, tiny.REAL, implementation="xla"),
    }
    for call, values in expected["calls"].items():
        assert relative_error(calls[call](), np.array(values)) < 0.03
    sums = [exact(np.asarray(leaf)).sum() for leaf in jax.tree.leaves(model)]
    assert_allclose(np.sum(np.abs(sums)), expected["sum of the arrays' sums"], rtol=1e-12)
