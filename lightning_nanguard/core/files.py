"""Writing to any fsspec location so that a file is whole or absent."""

import glob
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Literal

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import get_protocol


def join(folder: str, name: str) -> str:
    return posixpath.join(folder, name)


def scan_folder(root: str) -> str:
    return join(root, f"nanguard_runs/scan-{uuid.uuid4().hex[:8]}")


def exists(path: str) -> bool:
    filesystem, inner = url_to_fs(path)
    return bool(filesystem.exists(inner))


def below(folder: str) -> list[str]:
    """The files in and below a folder. There are none if it is a file, or is not there."""
    filesystem, inner = url_to_fs(folder)
    found = filesystem.find(inner) if filesystem.isdir(inner) else []
    return [join(folder, posixpath.relpath(file, inner)) for file in found]


def modified(path: str) -> float:
    filesystem, inner = url_to_fs(path)
    return float(filesystem.modified(inner).timestamp())


def is_local(path: str) -> bool:
    return get_protocol(path) in LocalFileSystem.protocol


def _would_glob(filesystem: AbstractFileSystem, *paths: str) -> bool:
    """An object store's `mv` and `rm` take `run[1]` for a pattern, and so miss it or hit `run1`."""
    return not isinstance(filesystem, LocalFileSystem) and any(map(glob.has_magic, paths))


def remove(path: str) -> None:
    filesystem, inner = url_to_fs(path)
    if _would_glob(filesystem, inner):
        for file in filesystem.find(inner):
            filesystem.rm_file(file)
        with suppress(OSError):  # In most stores a folder goes with its last file.
            filesystem.rmdir(inner)
    elif filesystem.exists(inner):
        filesystem.rm(inner, recursive=True)


def partial_name(path: str) -> str:
    folder, name = posixpath.split(path)
    return join(folder, f".{name}.partial")


def rename(source: str, target: str) -> None:
    filesystem, inner = url_to_fs(source)
    destination = url_to_fs(target)[1]
    filesystem.makedirs(posixpath.dirname(destination), exist_ok=True)
    if not _would_glob(filesystem, inner, destination):
        filesystem.mv(inner, destination, recursive=filesystem.isdir(inner))
        return
    if not filesystem.exists(inner):
        raise FileNotFoundError(source)
    for file in filesystem.find(inner):
        filesystem.makedirs(posixpath.dirname(copy := destination + file.removeprefix(inner)), exist_ok=True)
        filesystem.cp_file(file, copy)
    remove(source)


@contextmanager
def whole(path: str) -> Iterator[str]:
    """Yield a hidden name to write a file or folder under, and give it its real name once that has worked."""
    partial = partial_name(f"{path}.{uuid.uuid4().hex[:8]}")  # Ranks that report on their own may write at once.
    try:
        yield partial
        rename(partial, path)
    except BaseException:
        with suppress(OSError):
            remove(partial)
        raise


def opened(path: str, mode: Literal["rb", "wb"]) -> BinaryIO:
    filesystem, inner = url_to_fs(path)
    if mode == "wb":
        filesystem.makedirs(posixpath.dirname(inner), exist_ok=True)
    file: BinaryIO = filesystem.open(inner, mode)
    return file


@contextmanager
def created(path: str) -> Iterator[BinaryIO]:
    with whole(path) as partial, opened(partial, "wb") as file:
        yield file


def write(path: str, text: str) -> None:
    with created(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def read(path: str, limit: int) -> bytes:
    """A file's bytes, or a `ValueError` if there are more than `limit`."""
    with opened(path, "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"larger than {limit:,} bytes")
    return data
