"""What is removed from torch's cache after a compile was cut short, and what is left."""

from filelock import FileLock

from compile_magic.barrier.standing import standing
from compile_magic.compiler.inductor.recovery import remove_half_linked


def test_only_a_library_that_nobody_is_linking_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (folder := tmp_path / "ab").mkdir()
    (locks := tmp_path / "locks").mkdir()
    for key, mode in (("abandoned", 0o644), ("linking", 0o644), ("whole", 0o755)):
        (folder / f"{key}.main.so").touch(mode)
    with FileLock(locks / "linking.lock"), standing(None) as barrier:
        remove_half_linked(0)
    assert sorted(own.name for own in folder.iterdir()) == ["linking.main.so", "whole.main.so"]
    assert not barrier.left_out
