"""Corpora as they are shipped: text, rows, tokens, and what else a download holds."""

import errno
import gzip
import io
import json
import os
import sys
import tracemalloc
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trainer_runs import TEXT, llmc

from dist_mars.train.data import cache, corpus, rows, text, tokenizer
from dist_mars.train.data.corpus import load_corpus
from dist_mars.train.data.sources import find_files, stdlib_files
from dist_mars.train.data.token_files import TokenStream, open_token_file
from dist_mars.train.errors import TrainError
from dist_mars.train.settings.schema import DataConfig, ModelConfig

DOCUMENTS = ['Café "one"\nline two.', "", "a\u2028b\r\nc\\n 😀", " 日本語 "]
ENDED = "".join(f"{document}\0" for document in DOCUMENTS).encode()
PROSE = "Un café, s'il vous plaît.\n"
IDS = np.random.default_rng(0).integers(1, 50257, 3000)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 123456\n"


def lines(documents=DOCUMENTS, end="\n", escaped=False):
    objects = ({"id": n, "text": document} for n, document in enumerate(documents))
    return "".join(json.dumps(row, ensure_ascii=escaped) + end for row in objects)


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=3)
    return sink.getvalue().to_pybytes()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def packed(name, content):
    pack = {"gz": gzip.compress, "zst": zstd, "zstd": zstd}.get(name.lower().rpartition(".")[2])
    return pack(content) if pack else content


def llama3(tokens):
    return llmc(tokens, 20240801, 7, "<u4")


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def read(path):
    """The rows of a file, or the pieces of its text."""
    with open(path, "rb") as file:
        if path.suffix == ".parquet":
            return list(rows.read_parquet(file, "text"))
        if path.suffix == ".txt":
            return list(text.read_text(file, None))
        return list(rows.read_json_lines(file, "text", None))


ROWS = lines().encode()
BARE = IDS.astype("<u2").tobytes()


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("hypothesis")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes `files` into a folder, and returns all the tokens at `path`."""
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")
    monkeypatch.delenv("RANK", raising=False)

    def load(files, path=".", tokenizer="bytes", progress=False, **keys):
        for name, content in files.items():
            (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "data" / name).write_bytes(content)
        data = DataConfig(path, None, 0.05, None, str(tmp_path / "cache"))
        vars(data).update(keys)
        load.corpus = both = load_corpus(data, ModelConfig("gpt", tokenizer, 2), 2**17, progress)
        parts = [both.train] if data.val_path else [both.train, both.val]
        return [token for part in parts for token in part.read(0, len(part)).tolist()]

    return load


@pytest.fixture
def words(monkeypatch):
    """A stand-in for a Hugging Face tokenizer, which notes the batches that it is given."""

    class Words:
        eos_token_id = 999

        def __init__(self):
            self.batches = []

        def __len__(self):
            return 1000

        def __call__(self, texts, **options):
            self.batches.append(texts)
            return {"input_ids": [[len(word) for word in text.split()] for text in texts]}

    instance = Words()
    monkeypatch.setattr(tokenizer, "load_tokenizer", lambda name: instance)
    return instance


FORMS = {
    "plain": {"a.jsonl": ROWS},
    "Windows": {"A.JSONL": lines(end="\r\n \r\n").encode("utf-8-sig")},
    "PowerShell": {"a.ndjson": lines().rstrip().encode("utf-16")},
    "cat": {"a.jsonl": b"".join(lines([one]).encode("utf-8-sig") for one in DOCUMENTS)},
    "C4": {"c4-train.00000-of-01024.json.gz": gzip.compress(ROWS)},
    "C4 unpacked": {"c4-train.00000-of-01024.json": ROWS},
    "the Pile": {"train/00.jsonl.zst": zstd(lines(escaped=True).encode())},
    "two frames": {"a.JSONL.ZSTD": zstd(ROWS[:30]) + zstd(ROWS[30:])},
    "FineWeb": {"000_00000.parquet": parquet(id=range(4), text=DOCUMENTS)},
    "unmarked strings": {"a.parquet": parquet(text=[one.encode() for one in DOCUMENTS])},
    "two shards": {
        "a.jsonl": lines(DOCUMENTS[:1]).encode(),
        "b.parquet": parquet(text=pa.array(DOCUMENTS[1:]).dictionary_encode()),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_documents_give_the_same_tokens(load, capsys, form):
    assert bytes(load(FORMS[form])) == ENDED
    assert not capsys.readouterr().err


@settings(max_examples=50)
@given(
    st.lists(st.text(st.characters(codec="utf-8")), max_size=5),
    st.sampled_from(["a.jsonl", "a.jsonl.gz", "a.jsonl.zst"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.booleans(),
)
def test_any_rows_survive(scratch, documents, name, codec, end, escaped):
    (scratch / name).write_bytes(packed(name, lines(documents, end, escaped).encode(codec)))
    assert read(scratch / name) == documents
    (scratch / "a.parquet").write_bytes(parquet(text=pa.array(documents, pa.string())))
    assert read(scratch / "a.parquet") == documents


@settings(max_examples=80)
@given(st.sampled_from(["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet"]), st.data())
def test_damage_ends_in_one_line_and_a_cut_archive_is_always_refused(scratch, name, data):
    content = parquet(text=DOCUMENTS) if name == "a.parquet" else packed(name, ROWS)
    at = data.draw(st.integers(1, len(content) - 1))
    junk = data.draw(st.none() | st.binary(min_size=1, max_size=3))
    (scratch / name).write_bytes(content[:at] + (junk + content[at + len(junk) :] if junk else b""))
    try:
        read(scratch / name)
    except TrainError as error:
        assert name in str(error) and "\n" not in str(error)
    else:
        assert junk or name == "a.jsonl"


@pytest.mark.parametrize("name", ["a.txt.gz", "a.gz", "a.txt.zst"])
def test_compressed_text_has_no_end_byte(load, name):
    assert bytes(load({name: packed(name, PROSE.encode("utf-16"))})) == PROSE.encode()


def test_the_field_is_chosen_or_the_file_is_read_raw(load):
    content = b'{"text": "first", "body": "second"}\r\n'
    assert bytes(load({"a.jsonl": content})) == b"first\0"
    assert bytes(load({}, text_field="body")) == b"second\0"
    raw = load({"README.md": b"Read me."}, text_field=None)
    assert bytes(raw) == b"Read me." + content.replace(b"\r", b"")


def test_a_tokenizer_takes_batches_and_ends_each_row_and_text(load, words, monkeypatch):
    monkeypatch.setattr(tokenizer, "MAX_WHOLE_ROW_CHARS", 10)
    for module in (text, tokenizer):
        monkeypatch.setattr(module, "CHUNK_CHARS", 8)
    monkeypatch.setattr(tokenizer, "cores", lambda: 10)
    files = {"a.jsonl": lines(["a bb", "", "ccc dddddd eeeee"]).encode(), "b.txt": b"ffff"}
    assert load(files, tokenizer="words") == [1, 2, 999, 999, 3, 6, 5, 999, 4, 999]
    assert words.batches[0] == ["a bb", "", "ccc"]
    words.eos_token_id = None
    with pytest.raises(TrainError, match="no end-of-text token"):
        load({}, tokenizer="endless")


@settings(max_examples=60)
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff") | st.just("\n")),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 9),
)
def test_text_survives_any_marked_encoding_and_chunk_size(scratch, content, codec, newline, chunk):
    (scratch / "a.txt").write_bytes(("\ufeff" + content.replace("\n", newline)).encode(codec))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_CHARS", chunk)
        assert "".join(read(scratch / "a.txt")) == content


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_the_same_tokens_however_text_was_saved(load, codec):
    name = "mon été [1].txt"
    assert bytes(load({name: TEXT.replace("\n", "\r\n").encode(codec)}, name)) == TEXT.encode()
    assert len(load.corpus.val) == len(TEXT.encode()) // 20


def test_text_is_cut_where_saved_runs_had_it_cut(tmp_path):
    (tmp_path / "a.txt").write_text(("\ufeff" + PROSE * 3000 + "x" * 300_000) * 3, "utf-8")
    pieces = read(tmp_path / "a.txt")
    assert zlib.crc32("\0".join(pieces).encode()) == 0xC4CBAF5F  # as 0.1.0 gives


@pytest.mark.parametrize("preface", [0, 4086, 190_000])
def test_utf8_beside_the_declared_encoding(load, preface):
    content = "ID3" + "x" * preface + PROSE  # as an MP3 file starts
    files = {"a.txt": content.encode(), "b.txt": content.encode("cp1252")}
    assert bytes(load(files, encoding="cp1252")) == content.encode() * 2


@pytest.mark.parametrize(
    ("content", "codec", "declared"),
    [
        ("日本語 C:\\~ のテキスト", "shift_jis", True),
        ("日本語のテキストです。", "iso2022_jp", True),
        ("日本語のテキストです。", "utf-16-le", True),
        ("\u3000吾輩は猫である。\u3000名前はまだ無い。一\u3000", "utf-16-be", True),
        ('<meta charset="utf-8"> ' + PROSE, "cp1252", True),
        ('<?xml version="1.0" encoding="utf-16le"?> ', "utf-8", False),
        ("GIF89a is a format. " + PROSE, "utf-8", False),
        ("x" + "é" * 200_000, "utf-8", False),
        ("x" * 300_000 + PROSE, "cp1252", True),
        ("x" * 300_000 + PROSE, "UTF8", True),
        (PROSE, "utf-16-le", True),
        (PROSE, "utf-32-be", True),
    ],
    ids=lambda value: str(value)[:10],
)
def test_encodings_that_could_mislead_a_detector(load, content, codec, declared):
    tokens = load({"a.txt": content.encode(codec)}, encoding=codec if declared else None)
    assert bytes(tokens).decode() == content


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int64"])
def test_bare_tokens_of_a_declared_type_beside_llama_3_shards(load, dtype):
    files = {"a.bin": IDS.astype(dtype).tobytes(), "b.bin": llama3(IDS + 70_000)}
    assert load(files, token_dtype=dtype) == [*IDS, *IDS + 70_000]


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 50256), min_size=1), min_size=3, max_size=3), st.data())
def test_files_of_any_form_read_as_one_stream(scratch, parts, data):
    np.array(parts[0], "<u2").tofile(scratch / "0.bin")
    (scratch / "1.bin").write_bytes(llmc(parts[1]))
    np.save(scratch / "2.npy", np.array(parts[2], data.draw(st.sampled_from([">u2", "i4", "u8"]))))
    stream = TokenStream([open_token_file(scratch / name) for name in ("0.bin", "1.bin", "2.npy")])
    tokens = [token for part in parts for token in part]
    start = data.draw(st.integers(0, len(tokens) - 1))
    count = data.draw(st.integers(1, len(tokens) - start))
    assert stream.read(start, count).tolist() == tokens[start : start + count]


@settings(max_examples=40)
@given(st.sampled_from(["cut.bin", "cut.npy"]), st.floats(0, 1, exclude_max=True))
def test_a_file_with_a_header_is_refused_wherever_it_was_cut(scratch, name, where):
    path = scratch / name
    path.write_bytes((npy if name.endswith("npy") else llmc)(IDS[:300]))
    os.truncate(path, max(4, int(path.stat().st_size * where)))
    with pytest.raises(TrainError, match=rf"{name}.*truncated"):
        open_token_file(path)


def test_a_small_vocabulary_is_not_taken_for_32_bit_tokens(tmp_path):
    (IDS % 4).astype("<u2").tofile(tmp_path / "dna.bin")
    assert open_token_file(tmp_path / "dna.bin").count == len(IDS)


def test_bytes_as_tokens_on_request(load):
    assert bytes(load({"a.bin": PROSE.encode() * 20}, token_dtype="uint8")) == PROSE.encode() * 20


@settings(max_examples=40)
@given(st.integers(0, 40_000), st.integers(200, 3000), st.sampled_from([256, 50257, 128256]))
def test_the_width_of_bare_tokens_is_seen_behind_any_padding(scratch, padding, count, vocab_size):
    tokens = np.r_[np.zeros(padding, int), IDS[:count] * 3 % vocab_size]
    tokens.astype("<u2").tofile(scratch / "a.bin")
    assert open_token_file(scratch / "a.bin").count == len(tokens)
    tokens.astype("<u4").tofile(scratch / "a.bin")
    with pytest.raises(TrainError, match=r"wider than 16 bits; set data\.token_dtype"):
        open_token_file(scratch / "a.bin")


REFUSED = [
    ({"a.txt": b""}, {}, "empty"),
    ({"a.txt": "".encode("utf-16")}, {}, "empty"),
    ({"a.txt": b"hello"}, {"path": "a.txt"}, "too short: 5 tokens"),
    ({"a.txt": PROSE.encode("cp1252")}, {}, "not utf-8 text.*data.encoding"),
    ({"a.txt": PROSE.encode() * 9 + b"\xc3"}, {"encoding": "cp1252"}, "not utf-8 text"),
    ({"a.txt": ROWS}, {}, r"holds JSON lines .*'id'.* \.jsonl, or set data\.text_field=null"),
    ({"a.log.gz": gzip.compress(b'\n{"a": 1}\r\n\r\n{"b": 2}')}, {}, "holds JSON lines"),
    ({"a": lines().encode("utf-16")}, {}, "holds JSON lines"),
    ({"a.json": ROWS, "b.txt": TEXT.encode()}, {}, "a.json: holds JSON lines"),
    ({"a.txt": PROSE.encode("utf-16")[:-1]}, {}, "truncated"),
    ({"a.txt": PROSE.encode("utf-16-le")}, {}, "not utf-8 text.*utf-16-le"),
    ({"a.txt": PROSE.encode("utf-16-be")}, {"encoding": "cp1252"}, "NUL.*utf-16-le"),
    ({"a.jsonl": lines(escaped=True).encode("utf-16-le")}, {}, "line 1: not utf-8.*utf-16-le"),
    ({"a.txt": bytes(99)}, {}, "NUL"),
    ({"a.bin": b""}, {}, "empty"),
    ({"a.bin": bytes(99)}, {}, "truncated"),
    ({"a.bin": llmc([])}, {}, "empty"),
    ({"a.bin": llmc(IDS, version=2)}, {}, "unknown header: llm.c version 2"),
    ({"a.bin": llmc(IDS, magic=20240801)}, {}, "unknown header: llm.c version 1"),
    ({"a.bin": llmc(IDS, magic=7)}, {}, "unknown header: it starts with 7"),
    ({"a.bin": llama3([*IDS, 2**17])}, {}, "token 131072 .* vocabulary of 131072"),
    ({"a.npy": npy([*IDS, -1])}, {}, "token -1"),
    ({"a.npy": npy(IDS / 2)}, {}, "integers"),
    ({"a.npy": npy(IDS.astype(object))}, {}, "type is unknown"),
    ({"a.npy": npy(IDS.reshape(30, -1).T)}, {}, "Fortran order"),
    ({"a.npy": npy(IDS) + BARE}, {}, "longer than its header"),
    ({"a.npy": TEXT.encode()}, {}, "unknown"),
    ({"train.bin": BARE, "prepare.py": b"pass"}, {}, r"holds tokens and .*prepare\.py text"),
    ({"a.jsonl": b'{"id": 1, "body": "x"}'}, {}, "line 1: no field 'text'.*'id', 'body'"),
    ({"a.parquet": parquet(id=[1], body=["x"])}, {}, "no field 'text'.*'id', 'body'"),
    ({"a.jsonl.zst": zstd(ROWS + b'\n{"text": "cut')}, {}, "line 6: not JSON"),
    ({"a.jsonl": ROWS + b'{"text": "caf\xe9"}'}, {}, "line 5: not utf-8.*data.encoding"),
    ({"a.jsonl": ROWS + b'{"text": "\\ud83d"}'}, {}, "line 5: .*surrogate"),
    ({"a.jsonl": b'{"text": null}'}, {}, "line 1: 'text' is null"),
    ({"a.json": b'[{"text": "x"}]'}, {}, "line 1: not an object.*text_field=null"),
    ({"a.json": b"[" * 9000}, {}, "line 1: not JSON"),
    ({"a.json": b"[" * 10_001}, {}, "line 1: over 10,000 characters"),
    ({"a.parquet": parquet(text=[*DOCUMENTS, None])}, {}, "row 5: 'text' is null"),
    ({"a.parquet": parquet(text=[[1, 2]])}, {}, r"row 1: 'text' is \[1, 2\], not a string"),
    ({"a.parquet": parquet(text=["x"])}, {"text_field": None}, "cannot be read raw"),
    ({"a.parquet": b"<html>404</html>"}, {}, "cannot be read as Parquet"),
    ({"a.txt.gz": b"<html>404</html>"}, {}, "cannot be read as gzip"),
    ({"a.tar.gz": b"x"}, {}, r"cannot read \.tar files"),
    ({"a.jsonl.xz": b"x"}, {}, r"cannot read \.xz files"),
    ({"a.json.gz?download=true": gzip.compress(ROWS)}, {}, r"a \.gz file inside"),
    ({"a.jsonl": zstd(ROWS)}, {}, r"a \.zst file inside"),
    ({"a.bin": parquet(text=DOCUMENTS)}, {}, r"a \.parquet file inside"),
    ({"a.bin": b"PK\3\4" + BARE}, {}, "zip archive"),
    ({"a.jsonl.zst": zstd(ROWS), "a.jsonl": ROWS}, {}, "unpacked copy"),
    ({"a.bin": BARE, "a.bin.aria2": b"x"}, {"path": "*.bin"}, "unfinished download"),
    ({"a.bin.gz": b"x"}, {}, "unpack it"),
    ({"a.bin": b"Entry not found!"}, {}, "plain text"),
    ({"a.bin": PROSE.encode("cp1252") * 20}, {}, "plain text"),
    ({"a.bin": "привет мир\n".encode() * 20}, {"token_dtype": "uint32"}, "plain text"),
    ({"a.bin": IDS.astype(">u4").tobytes()}, {}, "wider than 16 bits"),
    ({"a.bin": IDS.astype("<i8").tobytes()}, {"token_dtype": "uint32"}, "wider than 32 bits"),
    ({"a.bin": BARE + b"\1\0"}, {"token_dtype": "uint32"}, "truncated"),
    ({"a.bin": llama3(IDS)[:-4]}, {}, "truncated"),
    ({"b.bin": bytes(4096), "a.bin": BARE}, {}, "only zeros"),
    *(({name: LFS}, {}, "git lfs pull") for name in ("a.txt", "a.bin", "a.parquet", "a.json.gz")),
    ({"b.txt.part": b"half", "a.txt": ROWS}, {}, "unfinished download"),
    ({".b.jsonl.icloud": b"x", "a.jsonl": ROWS}, {}, "placeholder"),
    ({".b.jsonl.icloud": b"x", "a.jsonl": ROWS}, {"path": "*.jsonl"}, "placeholder"),
    ({"load.py": b"pass", "a.jsonl": ROWS}, {}, "holds rows"),
    ({"val.bin": BARE, "train.bin": BARE}, {"path": "*.bin"}, "data.val_path"),
    ({"edu_val_00.bin": BARE, "edu_train_01.bin": BARE}, {}, "data.val_path"),
    ({"test/00.jsonl": ROWS, "train/00.jsonl": ROWS}, {}, "data.val_path"),
]


@pytest.mark.parametrize(("files", "keys", "cause"), REFUSED, ids=[case[2] for case in REFUSED])
def test_the_first_file_is_refused_in_one_line(load, monkeypatch, files, keys, cause):
    monkeypatch.setattr(rows, "MAX_LINE_CHARS", 10_000)
    with pytest.raises(TrainError, match=cause) as caught:
        load(files, **keys)
    assert next(iter(files)) in str(caught.value) and "\n" not in str(caught.value)


def test_a_path_must_name_regular_files(load):
    with pytest.raises(TrainError, match=r"no file found at a\.txt"):
        load({}, "a.txt")
    os.mkfifo("a.txt")
    with pytest.raises(TrainError, match=r"a\.txt is not a regular file"):
        load({}, "a.txt")


@pytest.mark.parametrize("path", ["books", "books/**/*.txt"])
def test_folders_and_globs_without_the_validation_file(load, capsys, path):
    files = {
        "a.txt": b"aaa",
        "more/b.txt": b"bbb",
        "val.txt": b"vvv",
        "empty.txt": b"",
        ".DS_Store": b"\0",
    }
    files = {f"books/{name}": content for name, content in files.items()}
    assert bytes(load(files, path, val_path="books/val.txt")) == b"aaabbb"
    assert load.corpus.val.read(0, len(load.corpus.val)).tolist() == [*b"vvv"]
    assert "empty.txt" in capsys.readouterr().err


def test_linked_folders_are_read_once(tmp_path):
    for name in ("top", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").touch()
    (tmp_path / "top/more").symlink_to("../elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to("../top")
    found = find_files("data.path", str(tmp_path / "top"))
    assert found == [tmp_path / "top/a.txt", tmp_path / "top/more/a.txt"]


def test_the_standard_library_holds_out_whole_files():
    train, val = stdlib_files(0.05)
    assert len(train) > 15 * len(val) > 0 and not set(train) & set(val)
    assert not any("site-packages" in path.parts for path in train)


@pytest.mark.parametrize("name", ["a.parquet", "a.txt.gz", "a.jsonl.zst"])
def test_without_the_extra(load, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert bytes(load({"b.jsonl": ROWS})) == ENDED
    with pytest.raises(TrainError, match=r"pip install pyarrow"):
        load({name: b"x"})


def test_a_validation_file_is_not_trained_on(load, capsys):
    files = {"train.bin": BARE, "val.bin": BARE[:200], "interval.bin": BARE[:20]}
    assert load(files, "*.bin", val_path="val.bin") == [*IDS[:10], *IDS]
    assert load({}, "val.bin") == [*IDS[:100]]
    assert not capsys.readouterr().err
    with pytest.raises(TrainError, match=r"val\.bin: named as held-out"):
        load({}, "*.bin", text_field=None)


def test_side_files_among_shards_are_left_out_and_rank_0_says_so(load, capsys, monkeypatch):
    side = ["README.md", "dataset_info.json", "SHA256SUMS", "_SUCCESS", "a.jsonl:Zone.Identifier"]
    assert bytes(load({"a.jsonl": ROWS, **dict.fromkeys(side, b"junk")})) == ENDED
    assert "README.md and 4 more" in capsys.readouterr().err
    monkeypatch.setenv("RANK", "1")
    load({})
    assert not capsys.readouterr().err


def test_a_tree_of_text_is_read_whole_with_warnings(load, capsys):
    files = {"README.md": b"Read me.", "package.json": b"{\n}", "row.txt": b"{}\nA set."}
    for written in (files, {}):  # the second time from the cache
        assert bytes(load(written)) == b"".join(files.values())
        said = capsys.readouterr().err
        assert "README.md as text" in said


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("end", ["é", "é and on", "ß“" + " " * 300_000 + "é"], ids=len)
@pytest.mark.parametrize("before", [99, 199_999, 300_000])
def test_the_first_accent_may_stand_anywhere(load, before, end, encoding):
    prose = "x" * before + end
    assert bytes(load({"a.txt": prose.encode(encoding)}, encoding="cp1252")) == prose.encode()


def test_text_is_tokenized_once_until_it_or_the_cache_changes(load, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        corpus, "Tokenizer", lambda *args: calls.append(0) or tokenizer.Tokenizer(*args)
    )
    tokens, first = load({"a.txt": TEXT.encode()}), load.corpus.fingerprint()
    assert (load({}), len(calls)) == (tokens, 1)
    os.truncate(next(tmp_path.glob("cache/*.tokens")), 10)
    assert (load({}), load.corpus.fingerprint(), len(calls)) == (tokens, first, 2)
    load({"a.txt": TEXT.upper().encode()})
    assert load.corpus.fingerprint() != first


def test_a_cache_among_the_data_is_not_data(load):
    assert load({"a.jsonl": ROWS}, cache_dir="cache") == load({}, cache_dir="cache") == [*ENDED]


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", ROWS), ("a.bin", BARE)], ids=["j", "b"])
def test_a_warm_cache_may_be_read_only(load, monkeypatch, name, content):
    def read_only(path, stack):  # modes do not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    tokens = load({name: content})
    monkeypatch.setattr(cache, "lock", read_only)
    assert load({}) == tokens
    with pytest.raises(TrainError, match=r"Read-only.*data\.cache_dir"):
        load({name: content * 2})


def test_what_a_killed_rank_left_in_the_cache_is_removed(tmp_path):
    (leftover := tmp_path / "key.0123.partial").touch()
    assert cache.cached(tmp_path / "key.tokens", lambda: [leftover.exists()]) == [False]


def test_only_the_rank_that_tokenizes_shows_a_bar(load, capsys, monkeypatch):
    monkeypatch.setattr(tokenizer, "BAR_DELAY_SECONDS", 0)
    load({"a.jsonl": ROWS}, progress=True)
    assert "tokenizing" in capsys.readouterr().err
    load({}, progress=True)
    load(FORMS["C4"], progress=False)
    assert "tokenizing" not in capsys.readouterr().err


def large(suffix, size):
    if suffix in ("txt", "bin"):
        return (b"ab c" if suffix == "txt" else b"\1\2\3\4") * 1_100_000 * size
    documents = [np.random.default_rng(n).bytes(2000).hex() for n in range(600 * size)]
    if suffix == "jsonl.zst":
        return zstd(lines(documents).encode())
    table, file = pa.table({"text": documents}), io.BytesIO()
    pq.write_table(table, file, use_dictionary=False, write_batch_size=64)
    return file.getvalue()


@pytest.mark.parametrize(
    ("suffix", "times", "growth"),
    [("txt", 10, 1.1), ("bin", 10, 1.1), ("jsonl.zst", 5, 1.3), ("parquet", 5, 1.3)],
)
def test_memory_is_flat_at_many_times_the_size(tmp_path, suffix, times, growth):
    peaks = []
    for size in (1, 1, times):  # the first pays for imports
        path = tmp_path / f"{len(peaks)}.{suffix}"
        path.write_bytes(large(suffix, size))
        tracemalloc.start()
        data = DataConfig(str(path), None, 0.05, None, tmp_path)
        load_corpus(data, ModelConfig("", "bytes", 2), 2**16, True).fingerprint()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < growth * peaks[1]
