"""Whether this machine may do and judge portable work."""

from tdml.arithmetic.portable.kernel import only_backends, self_test


def check_known_answers(device: str) -> None:
    """Raises `SelfTestError`. It is quick, since backends are tested only when first used."""
    with only_backends(()):
        for place in dict.fromkeys(("cpu", device)):  # what is merged or packed is on the CPU
            self_test(place)
