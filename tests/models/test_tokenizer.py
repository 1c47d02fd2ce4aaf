import json

import numpy as np
import pytest
import tokenizers
from numpy.testing import assert_array_equal

import jaxkern as jk
from tests.models import tiny
from tests.models.tiny import IDS, TYPES, WORDS
from tests.oracles import exact


def dump(folder, name, **content):
    (folder / f"{name}.json").write_text(json.dumps(content))


def ids_of(folder, *texts):
    return jk.models.load(folder).tokenize(*texts)[0][0].tolist()


def test_texts_and_pairs(folder):
    model = jk.models.load(folder)
    ids, real, types = model.tokenize(["The cat sat", "cats"], ["a mat", ""])
    assert_array_equal(ids, [IDS[0], [2, 5, 10, 3, 3, 0, 0, 0]])
    assert_array_equal(real, ids != 0)
    assert_array_equal(types, [TYPES[0], [0, 0, 0, 0, 1, 0, 0, 0]])
    assert (ids.dtype, real.dtype, types.dtype) == (np.int32, bool, np.int32)
    assert model.tokenize([])[0].shape[0] == model.tokenize([], [])[0].shape[0] == 0


@pytest.mark.parametrize(
    ("architecture", "limit", "padding_id"),
    [("roberta", 14, 1), ("gpt2", 16, 0), ("distilbert", 16, 0)],
)
def test_what_it_gives_goes_into_the_model(tmp_path, architecture, limit, padding_id):
    model = jk.models.load(tiny.write(tmp_path, architecture))
    ids, real, types = model.tokenize(["cat " * 50, "a"], ["mat", "the"])
    assert (ids.shape, ids[1, -1], types.any()) == ((2, limit), padding_id, False)
    assert_array_equal(exact(model(ids, real, types)), exact(model(ids, real)))
    with pytest.raises(ValueError, match=f"only {limit} positions"):
        model(np.full((1, limit + 1), 2))


def test_the_length_limit_is_the_models_and_not_that_of_tokenizer_json(folder):
    dump(folder, "tokenizer_config", model_max_length=10**30)
    assert len(ids_of(folder, "cat " * 50)) == 16
    dump(folder, "tokenizer_config", model_max_length=7)
    assert len(ids_of(folder, "cat " * 50)) == 7
    dump(folder, "sentence_bert_config", max_seq_length=10)
    assert ids_of(folder, "cat " * 50) == [2, *[5] * 8, 3]
    dump(folder, "sentence_bert_config", max_seq_length=10, tokenizer_args={"model_max_length": 5})
    assert len(ids_of(folder, "cat " * 50)) == 5


_SPECIAL = {"cls": ["[CLS]", 2], "sep": ["[SEP]", 3]}
PROCESSORS = {
    "bert": {"type": "BertProcessing", **_SPECIAL},
    "roberta": {
        "type": "RobertaProcessing",
        "trim_offsets": True,
        "add_prefix_space": False,
        **_SPECIAL,
    },
    "none": None,
}


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("limit", [10, 11])
@pytest.mark.parametrize("side", ["Left", "Right"])
def test_it_cuts_and_joins_as_the_library_does(folder, processor, limit, side):
    truncation = {"max_length": limit, "strategy": "LongestFirst", "direction": side, "stride": 0}
    definition = tiny.tokenizer() | {
        "post_processor": PROCESSORS[processor],
        "truncation": truncation,
    }
    dump(folder, "tokenizer", **definition)
    dump(folder, "tokenizer_config", model_max_length=limit, truncation_side=side.lower())
    library = tokenizers.Tokenizer.from_str(json.dumps(definition))
    library = library.compile() if hasattr(library, "compile") else library

    model, random = jk.models.load(folder), np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS[4:10], count)) for count in range(14)]
    # Where both texts exceed the limit, release 0.23.2 alone takes them for equally long.
    pairs = [(first, second) for first in texts for second in texts[:limit]]
    for inputs, columns in ((texts, [texts]), (pairs, zip(*pairs, strict=True))):
        got = zip(*model.tokenize(*columns), library.encode_batch(inputs), strict=True)
        for ids, real, types, expected in got:
            assert (ids[real].tolist(), types[real].tolist()) == (expected.ids, expected.type_ids)


def test_a_pair_of_very_long_texts(folder):
    """Before 1.0, the library would build 200 million encodings of what it cuts off."""
    assert ids_of(folder, "cat " * 100_001, "mat " * 100_000) == [2, *[5] * 7, 3, *[9] * 6, 3]


@pytest.fixture
def vocabulary(folder):
    (folder / "tokenizer.json").unlink()
    words = [*WORDS[:7], "Cat", "\u2028", *WORDS[9:]]
    (folder / "vocab.txt").write_text("\n".join(words) + "\n", encoding="utf-8")
    return folder / "vocab.txt"


@pytest.mark.parametrize(("config", "cat"), [({}, 5), ({"do_lower_case": False}, 7)])
def test_vocab_txt_with_its_own_letter_case(folder, vocabulary, config, cat):
    dump(folder, "tokenizer_config", **config)
    assert ids_of(folder, "Cat [MASK] mats?", "the") == [2, cat, 11, 9, 10, 1, 3, 4, 3]


def test_vocab_txt_as_windows_saves_it(folder, vocabulary):
    vocabulary.write_text(
        vocabulary.read_text("utf-8").replace("\n", " \n"), encoding="utf-8-sig", newline="\r\n"
    )
    assert ids_of(folder, "[PAD] mats [MASK]") == [2, 0, 9, 10, 11, 3]
    vocabulary.write_text(vocabulary.read_text("utf-8-sig"), encoding="utf-16")
    with pytest.raises(ValueError, match=r"vocab\.txt is not UTF-8"):
        jk.models.load(folder)


def test_added_tokens_beside_vocab_txt(folder, vocabulary):
    dump(folder, "added_tokens", **{"<e1>": 12, "dog": 13})
    dump(folder, "special_tokens_map", additional_special_tokens=["<e1>"], cls_token="the")
    assert ids_of(folder, "<e1> DOG") == [4, 12, 13, 3]
    with pytest.raises(ValueError, match="tokenizer's ids must be from 0 to 11, got 13"):
        jk.models.embed(jk.models.load(folder), ["a dog"])


@pytest.mark.parametrize(
    ("architecture", "expected"), [("gpt2", [8, 9]), ("roberta", [0, 8, 9, 2])]
)
def test_vocab_json_and_merges(tmp_path, architecture, expected):
    (tiny.write(tmp_path, architecture) / "tokenizer.json").unlink()
    alphabet = [chr(c) for c in (*range(33, 127), *range(161, 173), *range(174, 324))]
    words = dict.fromkeys(
        ["<s>", "<pad>", "</s>", "<unk>", "a", "t", "c", "Ġ", "at", "Ġc", *alphabet]
    )
    dump(tmp_path, "vocab", **{word: i for i, word in enumerate(words)})
    (tmp_path / "merges.txt").write_text("#version: 0.2\na t\nĠ c\n", encoding="utf-8")
    assert ids_of(tmp_path, "at c") == expected
    dump(tmp_path, "tokenizer_config", add_bos_token=True, tokenizer_class="GPT2Tokenizer")
    with pytest.raises(ValueError, match="add_bos_token"):
        ids_of(tmp_path, "at c")


def test_a_truncated_vocab_txt(folder, vocabulary):
    words = {"bert.embeddings.word_embeddings.weight": np.zeros((2000, 64), np.float32)}
    (
        tiny.write(folder, weights=tiny.tensors() | words, vocab_size=2000) / "tokenizer.json"
    ).unlink()
    assert ids_of(folder, "cat") == [2, 5, 3]
    vocabulary.write_bytes(vocabulary.read_bytes()[:-3])
    with pytest.raises(ValueError, match=r"vocab\.txt is truncated"):
        ids_of(folder, "cat")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "which BertJapaneseTokenizer needs"),
        ({"tokenizer_class": "GPT2Tokenizer"}, "nor vocab.json and merges.txt"),
        ({"do_basic_tokenize": False}, "do_basic_tokenize"),
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"unk_token": "<unk>"}, "does not have the unk_token"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_leaves_the_model(folder, vocabulary, config, message):
    dump(folder, "tokenizer_config", **config)
    model = jk.models.load(folder)
    assert np.isfinite(exact(model(IDS))).all()
    with pytest.raises(ValueError, match=message):
        model.tokenize("cat")


def test_settings_override_tokenizer_json(folder):
    dump(folder, "tokenizer_config", do_lower_case=False, model_input_names=["input_ids"])
    assert ids_of(folder, "Cat") == [2, 1, 3]
    assert not jk.models.load(folder).tokenize("a", "cat")[2].any()
    dump(folder, "sentence_bert_config", do_lower_case=True)
    assert ids_of(folder, "Cat") == [2, 5, 3]


def test_special_tokens_that_tokenizer_json_does_not_list(folder):
    dump(folder, "tokenizer_config", additional_special_tokens=["##s"])
    assert ids_of(folder, "a ##s [SEP]") == [2, 8, 10, 3, 3]


def test_a_truncated_tokenizer_stops_the_load(folder):
    path = folder / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"tokenizer\.json is not valid JSON"):
        jk.models.load(folder)
