"""Expands folders and archives into lists of files."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from recbole_ext.converters.parts import list_parts
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import DiskFullError, InputError, quoted

_TAR = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def _members(archive: Path) -> Iterator[tuple[str, int, Callable[[], Any]]]:
    """Each plain file's name, size and opener. Links and devices are skipped."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                if not info.is_dir():
                    yield info.filename, info.file_size, partial(zipped.open, info)
    else:
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile():
                    yield member.name, member.size, partial(tar.extractfile, member)


def _unpack(archive: Path, folder: Path, wanted: Callable[[str], object]) -> Path:
    folder.mkdir(parents=True)
    try:
        for name, size, opener in _members(archive):
            relative = PurePosixPath(name.replace("\\", "/"))
            target = folder.joinpath(*relative.parts)
            if ".." in relative.parts or not target.is_relative_to(folder):
                raise InputError(f"{archive} holds {quoted(name)}, which would be unpacked outside its folder.")
            if not wanted(relative.name):
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            if size > shutil.disk_usage(folder).free:
                raise DiskFullError(f"{archive} holds {quoted(name)} of {size:,} bytes, more than the disk has free.")
            with opener() as source, target.open("wb") as file:
                shutil.copyfileobj(source, file)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, RuntimeError) as error:
        raise InputError(f"Cannot unpack {archive}: {str(error).splitlines()[0]}") from error
    return folder


def expand(sources: Iterable[Path], space: Workspace, wanted: Callable[[str], object] = bool) -> list[Path]:
    """List the files among the sources and in their folders. Only the `wanted` names are unpacked from archives."""
    files = []
    for source in sources:
        if not source.exists():
            raise InputError(f"There is no file or folder {source}.")
        if source.is_file() and source.name.lower().endswith((".zip", *_TAR)):
            files += list_parts(_unpack(source, space.new_path() / source.name, wanted), source, space)
        elif source.is_dir():
            files += list_parts(source, source, space)
        else:
            files.append(source)
    return list(dict.fromkeys(files))
