"""Image files as shards. The driver lists them, and the executors read them."""

from __future__ import annotations

import io
import posixpath
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from learn.errors import ArgumentError, DataError
from orca.common import OrcaContext
from orca.data import storage
from orca.data._shards import rows
from orca.data._shards.contents import Holds
from orca.data._shards.stage import Stage
from orca.data._storage.task_access import TaskAccess
from orca.data.shard import SparkXShards

_DEFAULT_TYPE = ".jpg"
_USUAL_TYPES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FILES_PER_PARTITION = 1000  # at most, since a partition is stacked in memory


def read_images(
    file_path: Any,
    label_func: Callable[[str], Any] | None = None,
    target_path: Any = None,
    image_type: str = _DEFAULT_TYPE,
    target_type: str = ".png",
    backend: str = "pillow",
) -> SparkXShards:
    """A shard for each file, in the order of their paths, with a Pillow image in RGB.

    It is `(image, label_func(path))`, or `(image, target)` with the file of the same name under
    `target_path`, or else the image alone.
    """
    if backend not in ("pillow", "spark"):
        raise ArgumentError(f'backend must be "pillow" or "spark", not {backend!r}.')
    if label_func is not None and (target_path is not None or not callable(label_func)):
        raise ArgumentError("Give label_func, a function of a path, or target_path, and not both.")
    _pillow()
    any_type = image_type == _DEFAULT_TYPE and target_path is None
    images = _listed(file_path, _USUAL_TYPES if any_type else _types("image_type", image_type))
    files: list[tuple[Any, ...]] = [(file,) for _, file in images]
    load: Callable[..., Any] = _image
    if target_path is not None:
        targets = dict(_listed(target_path, _types("target_type", target_type)))
        for name, file in images:
            if name not in targets:
                raise DataError(
                    f"{file.redacted} has no target {name}{target_type} in "
                    f"{storage.resolve(target_path).redacted}. Add it, or check target_type."
                )
        files, load = [(file, targets[name]) for name, file in images], _with_target
    elif label_func is not None:
        files, load = [(file, label_func(str(file))) for _, file in images], _with_label

    sc = OrcaContext.get_spark_context()
    parts = min(len(files), max(sc.defaultParallelism, -(-len(files) // _FILES_PER_PARTITION)))
    groups = [files[start:stop] for start, stop in pairwise(rows.even_bounds(len(files), parts))]
    access = TaskAccess(item for one in files for item in one if isinstance(item, storage.Location))
    rdd = sc.parallelize(groups, parts).flatMap(lambda group: (load(access, *one) for one in group))
    return SparkXShards._of(Stage(rdd), origin=Holds.EXAMPLES)


def _types(argument: str, given: Any) -> tuple[str, ...]:
    if not isinstance(given, str) or not given:
        raise ArgumentError(f'{argument} must be the end of a name, like ".png", not {given!r}.')
    return (given.lower() if "." in given else f".{given.lower()}",)


def _listed(path: Any, endings: tuple[str, ...]) -> list[tuple[str, storage.Location]]:
    """Each file, with its name within the folder and without its ending."""
    root = storage.resolve(path)
    if (entry := storage.entry(root)) is None:
        raise ArgumentError(f"There is nothing at {root.redacted}. Check the path.")
    if not entry.is_folder:
        return [(posixpath.splitext(root.name)[0], root)]
    found = [
        (posixpath.relpath(file.path, root.path)[: -len(ending)], file)
        for file in _visible(root)
        for ending in endings
        if file.name.lower().endswith(ending)
    ]
    if not found:
        raise ArgumentError(
            f"{root.redacted} has no files that end in {' or '.join(endings)}. Check the path, "
            "image_type and target_type."
        )
    return found


def _visible(folder: storage.Location) -> Iterator[storage.Location]:
    for entry in storage.entries(folder):
        if not entry.location.name.startswith((".", "_SUCCESS", "_temporary", "__MACOSX")):
            yield from _visible(entry.location) if entry.is_folder else [entry.location]


def _with_label(access: TaskAccess, file: storage.Location, label: Any) -> tuple[Any, Any]:
    return _image(access, file), label


def _with_target(
    access: TaskAccess, file: storage.Location, target: storage.Location
) -> tuple[Any, Any]:
    mask = _image(access, target, mode=None)  # its values are classes, not colours
    return _image(access, file), mask


def _image(access: TaskAccess, file: storage.Location, mode: str | None = "RGB") -> Any:
    with access.activate(file):
        pillow, content = _pillow(), storage.read(file)
    try:
        with pillow.open(io.BytesIO(content)) as image:
            return image.convert(mode) if mode else image.copy()
    except Exception as error:  # each format's decoder has errors of its own
        cause = "its format is unknown" if "BytesIO" in str(error) else error
        raise DataError(
            f"{file.redacted} is damaged or is not an image: {cause}. Replace it, or remove it."
        ) from None


def _pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise ImportError(
            "read_images needs Pillow, on the driver and in the executors. Install it with "
            "pip install 'orca-estimator[images]'."
        ) from None
    return Image
