"""A user's own images, in one folder for each class."""

import math
import os
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path, PurePath

import numpy as np
from PIL import Image, ImageOps

from recbole_ext.convert.request import IMAGE_SIZE, Request
from recbole_ext.convert.sensors.windows import check_size, encode_names
from recbole_ext.errors import BadFile, InputError, NoData, OverLimit, quoted, some
from recbole_ext.io.folders import expand
from recbole_ext.io.names import natural_key
from recbole_ext.io.workspace import Workspace

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Not EPS, for which Pillow runs a program.
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def read_image(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """uint8 [H, W, 1 or 3]: upright, on white where it is transparent, scaled and cropped about its centre."""
    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as opened,
        ):
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip.
                image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("L" if shape[2] == 1 else "RGB")
            return np.asarray(ImageOps.fit(image, (shape[1], shape[0]))).reshape(shape)
    except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise OverLimit(
            f"{path} has more than the limit of {Image.MAX_IMAGE_PIXELS:,} pixels.", limit=Image.MAX_IMAGE_PIXELS
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadFile(f"{path} is damaged, or is not an image in one of {', '.join(_FORMATS)}.", path=path) from error


def list_files(source: Path, space: Workspace) -> dict[Path, PurePath]:
    """Each file, and its path within the folder or archive."""
    names = {}
    for path in expand([source], space):
        if source.is_dir():
            names[path] = PurePath(path.relative_to(source))
        else:
            names[path] = PurePath(*([path.name] if path == source else path.relative_to(space.folder).parts[2:]))
    return dict(sorted(names.items(), key=lambda item: natural_key(item[1].as_posix())))


def _labels(folders: list[tuple[str, ...]], space: Workspace) -> list[str | None]:
    """The first folder in which the images' paths differ, below any such as train and test."""
    depth = len(os.path.commonprefix(folders))  # noqa: RUF071 - these are tuples of whole names.
    tops = {parts[depth].lower() for parts in folders if len(parts) > depth}
    if tops and tops <= _SPLITS:
        space.progress.warn(f"The folders {', '.join(sorted(tops))} are pooled: each client gets its own split.")
        depth += 1
    return [unicodedata.normalize("NFC", parts[depth]) if len(parts) > depth else None for parts in folders]


def read_classes(
    sources: Sequence[Path], shape: tuple[int, ...], skip_bad_rows: bool, space: Workspace
) -> dict[str, np.ndarray]:
    """The arrays of a data set whose images have this shape."""
    folders = {}
    for source in sources:
        space.summary.sources.append(source.resolve().name)
        top = source.resolve().name if source.is_dir() else source.name.partition(".")[0]
        for path, name in list_files(source, space).items():
            if path.suffix.lower() in SUFFIXES:
                folders[path] = top, *name.parent.parts
            else:
                space.summary.dropped["not a known kind of image"] += 1
    found = zip(folders, _labels(list(folders.values()), space), strict=True)
    labels = {path: label for path, label in found if label}
    space.summary.dropped["outside the class folders"] += len(folders) - len(labels)
    if len(set(labels.values())) < 2:
        raise NoData(f"The sources need two or more folders, one for each class, of {', '.join(SUFFIXES)} files.")
    check_size(len(labels) * math.prod(shape), "Give fewer images, or convert them with a lower --size.")
    x, kept = np.empty((len(labels), *shape), np.uint8), list[str]()
    with space.progress.task("Reading images", len(labels)) as advance:
        for path, label in labels.items():
            try:
                x[len(kept)] = read_image(path, x.shape[1:])
                kept.append(label)
            except InputError as error:
                if not skip_bad_rows:
                    raise BadFile(f"{error} Remove it, or drop such files with --skip-bad-rows.") from error
                space.summary.dropped["unreadable image"] += 1
            advance(1)
    if not kept:
        raise space.summary.nothing_left("No image is left")
    space.summary.kept = len(kept)
    y, classes = encode_names(kept)
    return {"x": x[: len(kept)], "y": y, "classes": classes}


def read(request: Request, space: Workspace) -> dict[str, np.ndarray]:
    size = request.size or IMAGE_SIZE
    return read_classes(request.sources, (size, size, 3), request.skip_bad_rows, space)


def read_unlabelled(path: Path, shape: tuple[int, ...], space: Workspace) -> tuple[list[str], np.ndarray]:
    """A name for each image of a file, a folder or an archive, and x [N, H, W, 1 or 3]."""
    files = list_files(path, space)
    names = {file: name.as_posix() for file, name in files.items() if file == path or file.suffix.lower() in SUFFIXES}
    if not names:
        raise NoData(f"{path} holds no image. These kinds are read: {', '.join(SUFFIXES)}.")
    if len(names) < len(files):
        others = some(quoted(name.as_posix()) for file, name in files.items() if file not in names)
        space.progress.warn(f"Skipped these files, which are not a known kind of image: {others}.")
    check_size(len(names) * math.prod(shape), "Give fewer images at a time.")
    return list(names.values()), np.stack([read_image(file, shape) for file in names])
