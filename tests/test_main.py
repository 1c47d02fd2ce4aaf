import re

import pytest

from jaxkern.__main__ import main
from jaxkern.demo.passages import read_passages
from tests.models import tiny


def errors(output):
    return {
        name: float(error) for name, error in re.findall(r"(?m)^(.*, \w+)  .* ([\d.]+)%", output)
    }


def test_generated_weights(capsys):
    main(["--batch", "1"])
    found = errors(capsys.readouterr().out)
    assert list(found) == [
        "plain JAX, bfloat16",
        "jaxkern, bfloat16",
        "jaxkern, int8",
        "jaxkern, fp8",
    ]
    assert all(0 < error < 15 for error in found.values())


@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_a_checkpoint_on_text(tmp_path, capsys, architecture):
    (tmp_path / "text").write_text("The cat sat\n\non a mat\ncats\n")
    main(["--model", str(tiny.write(tmp_path, architecture)), "--text", str(tmp_path / "text")])
    output = capsys.readouterr().out
    assert "3 x 5, with 14 real tokens" in output
    assert [0 < error < 6 for error in errors(output).values()] == [True] * 4


@pytest.mark.parametrize("content", ["café\ncat\n", "\ufeffcafé\r\n\r\n cat", "café\rcat\r"])
def test_text_as_people_save_it(tmp_path, content):
    (tmp_path / "text").write_bytes(content.encode())
    assert read_passages(tmp_path / "text") == ["café", "cat"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café".encode("cp1252"), "not UTF-8"),
        ("cat".encode("utf-16"), "not UTF-8"),
        (b"\n", "no text"),
    ],
)
def test_unusable_text_names_its_cause(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        main(["--model", str(tmp_path), "--text", str(tmp_path / "text")])
