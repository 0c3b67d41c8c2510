"""Replace a file atomically, so that a crash or a failed write leaves the previous file intact."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def write_atomically(path: Path, shared: bool = False) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    The file's permissions follow the umask. A failure removes the temporary file and the directories that
    this call created, and an `OSError` is raised again with a message that names `path`.

    Args:
        path: The destination. Missing parent directories are created.
        shared: Whether several processes may write `path` at once, which needs a unique temporary name.
            Otherwise the name is fixed, so that the next write removes what a killed process left.
    """
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex if shared else path.name}")
    new_directories = [directory for directory in path.parents if not directory.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.unlink(missing_ok=True)
        temporary_path.touch()
        default_mode = _get_file_mode(temporary_path)
        yield temporary_path
        if _get_file_mode(temporary_path) != default_mode:  # safetensors recreates the file with mode 0600.
            temporary_path.chmod(default_mode)
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException as error:
        with suppress(OSError):
            temporary_path.unlink()
        for directory in new_directories:
            with suppress(OSError):  # Not created, or another process has written to it.
                directory.rmdir()
        if not isinstance(error, OSError):
            raise
        message = f"cannot write {path}: {error.strerror or error}"
        raise (OSError(message) if error.errno is None else OSError(error.errno, message)) from error


def _get_file_mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)
