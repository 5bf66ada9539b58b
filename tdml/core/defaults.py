"""Default values that can be told from the same value given on purpose."""


class _LeftOut:
    pass


class DefaultInt(int, _LeftOut):
    pass


class DefaultFloat(float, _LeftOut):
    pass


class DefaultStr(str, _LeftOut):
    pass


def is_given(setting: object) -> bool:
    return setting is not None and not isinstance(setting, _LeftOut)
