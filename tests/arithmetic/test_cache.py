import pytest

from tests.storage.damage import DAMAGES

numba = pytest.importorskip("numba")


@pytest.mark.exhaustive
@pytest.mark.parametrize("damage", ["truncated", "emptied", "zero-filled"])
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_compiled_file_is_made_again(damage, pattern, tmp_path, monkeypatch, caplog):
    from tdml.arithmetic.portable.backends.fused.support import compiled

    def start():
        def double(x):
            return 2 * x

        loop = compiled(double)
        assert loop(4) == 8
        return sum(loop.stats.cache_hits.values())

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert (start(), start()) == (0, 1)
    (path,) = tmp_path.rglob(pattern)
    DAMAGES[damage](path)
    assert (start(), start()) == (0, 1)
    assert str(path.parent) in caplog.text
