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


def _garble(path):
    """Change one digit or letter, so that the file may still parse."""
    data = bytearray(path.read_bytes())
    places = [n for n in range(len(data) // 2, len(data)) if data[n : n + 1].isalnum()]
    place = places[len(places) // 2] if places else len(data) // 2
    data[place] = ord("3") if data[place] == ord("2") else ord("2")
    path.write_bytes(data)


def _make_unreadable(path):
    """Permissions would not stop root."""
    path.unlink()
    path.symlink_to(path.parent, target_is_directory=True)


DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path: path.write_bytes(b""),
    "zero-filled": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "garbled": _garble,
    "unreadable": _make_unreadable,
}
