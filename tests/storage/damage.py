"""What a failing disk does."""

from contextlib import suppress


def flip(path, bit=None):
    """One bit, by default in the middle. A file that has just been deleted is passed over."""
    with suppress(FileNotFoundError), path.open("r+b") as file:
        data = file.read()
        if data:
            offset, shift = divmod(4 * len(data) if bit is None else bit, 8)
            file.seek(offset)
            file.write(bytes([data[offset] ^ 1 << shift]))
