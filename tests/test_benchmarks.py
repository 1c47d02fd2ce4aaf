"""The published figures are those of the results file."""

import shutil
from pathlib import Path

import jax
import pytest

import jaxkern as jk
from benchmarks import __main__ as command
from benchmarks import publish, results

GROUP = {
    "device": "Card",
    "jax": "1.0",
    "unit": "ms",
    "times": {
        "won": {"JAX": 6, "a": 2, "b": 1, "PyTorch": 4},
        "lost": {"JAX": 0.5, "b": 1000},
    },
}


def test_the_page_shows_every_group_as_it_was_saved():
    page, groups = publish.PAGE.read_text("utf-8"), results.load()
    assert publish.with_tables(page, groups) == page
    assert all(f"<!-- {name} -->" in page for name in (*groups, *command.WHOLE, *command.OPS))


def test_speeds_are_against_the_fastest_peer_and_losses_are_bold():
    page = publish.with_tables("Before\n\n<!-- mine -->\n| old |\n\nAfter\n", {"mine": GROUP})
    assert page.splitlines()[3:] == [
        "| Case, ms | JAX | PyTorch | a | b | Speed |",
        "|---|---|---|---|---|---|",
        "| won | 6.00 | 4.00 | 2.00 | 1.00 | 2.00 to 4.00 |",
        "| lost | 0.50 |  |  | 1,000 | **0.00** |",
        "",
        "After",
    ]


def test_saving_one_group_keeps_the_others(monkeypatch, tmp_path):
    before = results.load()
    monkeypatch.setattr(results, "PATH", Path(shutil.copy(results.PATH, tmp_path)))
    results.save("mine", GROUP)
    assert results.load() == before | {"mine": GROUP}


def test_a_plan_for_another_card_is_not_saved(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(results, "PATH", tmp_path / "results.json")
    with jk.plan_for("8.9"), pytest.raises(SystemExit):
        command.main(["embedding", "--save"])
    assert "--save needs" in capsys.readouterr().err
