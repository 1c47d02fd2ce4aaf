"""What the commands and the notebooks take from a user."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def read_passages(path: str | Path) -> list[str]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}); save it as UTF-8") from error
    passages = [line.strip() for line in text.split("\n") if line.strip()]
    if not passages:
        raise ValueError(f"{path} has no text; it needs a passage on each line")
    return passages


def python_passages() -> list[str]:
    """The paragraphs of Python's own documentation: a text that every machine has."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    return list(dict.fromkeys(p for p in paragraphs if len(p) > 200 and p[0].isalpha()))
