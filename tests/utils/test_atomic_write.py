import errno
import os
import stat

import pytest

from hyperpeft._utils.atomic_write import write_atomically


def write_and_raise(path, error):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("incomplete")
        raise error


@pytest.mark.parametrize("error", [OSError("failed"), ValueError("failed"), KeyboardInterrupt()], ids=repr)
def test_failure_leaves_the_directory_unchanged(tmp_path, error):
    (tmp_path / "existing").write_text("previous")
    for path in (tmp_path / "existing", tmp_path / "new/nested/file"):
        with pytest.raises(type(error)):
            write_and_raise(path, error)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


def test_os_error_names_the_destination_and_keeps_its_type(tmp_path):
    with pytest.raises(PermissionError, match=r"cannot write \S+result\.json: denied$"):
        write_and_raise(tmp_path / "result.json", OSError(errno.EACCES, "denied"))


def test_next_write_removes_the_file_of_a_killed_process(tmp_path):
    (tmp_path / ".partial-file").write_text("stale")
    with write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("complete")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["complete"]


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
@pytest.mark.parametrize("umask", [0o002, 0o022, 0o077])
def test_permissions_follow_the_umask(tmp_path, umask):
    previous_umask = os.umask(umask)
    try:
        with write_atomically(tmp_path / "file") as temporary_path:
            temporary_path.chmod(0o640)
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o666 & ~umask
