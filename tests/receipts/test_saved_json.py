"""With the receipt that the first release wrote."""

import json
import tarfile
from pathlib import Path

import pytest

from tdml.core import FormatError, encode
from tdml.receipts.attachment import Attachment
from tdml.receipts.receipt import Receipt
from tdml.receipts.saved_json import decode_saved


@pytest.fixture(scope="module")
def text():
    with tarfile.open(Path(__file__).parents[1] / "saved/format-1.tar.xz") as archive:
        member = next(each for each in archive if each.name.endswith("fetched/receipt.json"))
        return archive.extractfile(member).read().decode()


def reversed_keys(text):
    return json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs))))


LAYOUTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "blank lines": lambda text: f"\n{text}\n\n",
    "tabs": lambda text: json.dumps(json.loads(text), indent="\t"),
    "key order": reversed_keys,
    "escapes": lambda text: text.replace("/", "\\/").replace("'", "\\u0027"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_receipt_reads_the_same_however_it_was_saved(text, layout):
    saved = LAYOUTS[layout](text)
    marked = [f"\ufeff{saved}".encode(each) for each in ("utf-8", "utf-16-le", "utf-16-be")]
    for data in (saved.encode(), saved.encode("utf-16-le"), saved.encode("utf-32"), *marked):
        assert Receipt.read(data).to_bytes() == text.encode()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"job": 1', '"job": 2, "job": 1', "'job' twice"),
        ('"job": 1', '"\\u006aob": 2, "job": 1', "'job' twice"),
        ('"version": 1', '"version": 1, "version": 1', "'version' twice"),
        ('"payouts": {', '"payouts": {}, "payouts": {', "'payouts' twice"),
        ('"documents": {', '"documents": {' + f'"{0:064}": "",' * 2, "twice"),
        ('"job": 1', '"job": true', "Expected `int`"),
        ('"job": 1', '"job": 1, "approved": true', "unknown field"),
        (',\n    "model"', '0000000000000001,\n    "model"', "edited"),
        ('"version": 1', '"version": 2', "not those of version 2"),
        ("\n}\n", "\n}\n{}", "trailing"),
    ],
)
def test_what_another_reader_might_take_differently_is_refused(text, old, new, words):
    assert old in text
    with pytest.raises(FormatError, match=words):
        Receipt.read(text.replace(old, new, 1).encode("utf-16"))


@pytest.mark.parametrize("data", [b"", b"\xff\xfe{", b"\xe9", ("[" * 10**5).encode("utf-16")])
def test_what_is_no_receipt_is_refused(data):
    with pytest.raises(FormatError):
        Receipt.read(data)


def test_an_attachment_gives_back_the_bytes_that_the_job_names():
    data = encode(Attachment("best", {"b.json": b"\xff\xfe", "a.json": b"{}"}, {"é": "w"}))
    assert encode(decode_saved(reversed_keys(data).encode("utf-16"), Attachment)) == data
