"""The command that measures accuracy on a user's text."""

import re

import numpy as np
import pytest

from benchmarks import accuracy
from tests.models import tiny


@pytest.fixture
def text(tmp_path):
    words = np.random.default_rng(0).choice(tiny.WORDS[4:10], (12, 9))
    (tmp_path / "text").write_text("\n".join(map(" ".join, words)))
    return str(tmp_path / "text")


@pytest.mark.parametrize(
    ("kind", "header"), [("bert", "KL over"), ("gpt2", "perplexity"), ("bare", "mean cosine")]
)
def test_each_kind_of_model_gets_its_measure(tmp_path, text, capsys, kind, header):
    bare = {name: x for name, x in tiny.tensors().items() if not name.startswith("cls")}
    folder = tiny.write(tmp_path, weights=bare) if kind == "bare" else tiny.write(tmp_path, kind)
    accuracy.main([text, str(folder)])
    output = capsys.readouterr().out
    figures = {name: float(x) for name, x in re.findall(r"(?m)^(\w+)  +(-?\d\.\d{4})", output)}
    distances = {name: abs(x - (kind == "bare")) for name, x in figures.items()}
    assert header in output and list(figures) == ["float32", "bfloat16", "fp8", "int8", "mixed"]
    assert distances["float32"] == 0 < distances["fp8"] < 0.01


def test_weight_only_recipes_in_float16(tmp_path, text, capsys):
    accuracy.main([text, str(tiny.write(tmp_path)), "--dtype", "float16"])
    figures = dict(re.findall(r"(?m)^(\S.*?)  +(-?\d\.\d{4})", capsys.readouterr().out))
    names = ["float16", "int8 weights", "int4 weights, groups of 32"]
    exact, int8, int4 = (abs(float(figures[name])) for name in names)
    assert exact <= int8 < int4 < 0.1


def test_it_never_scores_what_it_calibrates_on(tmp_path, capsys):
    (tmp_path / "text").write_text("a cat\na cat\n")
    with pytest.raises(SystemExit):
        accuracy.main([str(tmp_path / "text"), "unused"])
    assert "a passage to score and another to calibrate" in capsys.readouterr().err
