"""Text from outside: files as editors and shells save them, and the words of strangers."""

import codecs
import contextlib
from pathlib import Path

from tdml.core.errors import FormatError, TdmlError


def read_text(path: Path, kind: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Every line ending comes back as a line feed."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TdmlError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with contextlib.suppress(UnicodeDecodeError):
        text = data.decode("utf-16" if wide else "utf-8-sig")
        if "\0" not in text:  # UTF-16 without its mark passes for UTF-8 but for these
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise FormatError(f"The {kind} {path} is not Unicode text. Save it as UTF-8.")


def printable(text: str, *, spell_out: bool = False) -> str:
    """Text from the chain or a node is a stranger's, and must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] if spell_out else " " for c in text)
