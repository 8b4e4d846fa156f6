import os
import resource
from contextlib import contextmanager

import pytest

from segue.host.files import write_atomically


@contextmanager
def limit_file_size(max_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def test_mode_applies_only_to_new_files(workspace):
    file_path = workspace / "f"
    write_atomically(str(file_path), b"one", mode=0o640)
    write_atomically(str(file_path), b"two", mode=0o600)
    assert file_path.read_bytes() == b"two"
    assert file_path.stat().st_mode & 0o777 == 0o640
    assert os.listdir(workspace) == ["f"]


def test_new_file_mode_follows_umask(workspace):
    (workspace / "usual").touch()
    write_atomically(str(workspace / ("n" * 255)), b"")
    assert (workspace / ("n" * 255)).stat().st_mode == (workspace / "usual").stat().st_mode


@pytest.mark.parametrize("names", [["f"], ["f", "twin"]])
def test_failed_write_leaves_directory_unchanged(workspace, names):
    file_path = workspace / "f"
    file_path.write_bytes(b"old")
    for name in names[1:]:
        os.link(file_path, workspace / name)
    with pytest.raises(OSError, match="too large"), limit_file_size(2**22):
        write_atomically(str(file_path), bytes(2**23))
    assert file_path.read_bytes() == b"old"
    assert sorted(os.listdir(workspace)) == names


def test_write_to_fifo_is_rejected(workspace):
    os.mkfifo(workspace / "pipe")
    with pytest.raises(OSError, match="Is a pipe"):
        write_atomically(str(workspace / "pipe"), b"x")
    assert (workspace / "pipe").is_fifo()
