"""Saves and loads models and weights in Keras's own file formats.

The files are passed around as bytes, so that only the driver needs access to the user's paths.
"""

import builtins
import importlib
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from learn.errors import ArgumentError, CheckpointError
from learn.state.archive import is_zip
from learn.tf2.adapters.library import KERAS_2, KERAS_3, is_compiled, is_keras_2, weights_of
from learn.tf2.saving import containers

# The contents of a saved model's files, by what follows the model's path in each file's path:
# "" for a single file, "/a/b" in a folder, and ".index" after a TensorFlow checkpoint's prefix.
Files = dict[str, bytes]

HDF5_SUFFIXES = (".h5", ".hdf5")
_SAVED_MODEL = "/saved_model.pb"
# Of a model that has several files, the one that holds its weights or their checksums.
_WEIGHTS_FILES = ("/variables/variables.index", ".index", "/model.weights.h5")


def model_files(model: Any, suffix: str, *, include_optimizer: bool, **saved_model: Any) -> Files:
    """Saves the whole model, and returns its files.

    `suffix` is ".keras", ".h5", or "" for a folder. `saved_model` has the arguments that only
    tf_keras's SavedModel folder takes.
    """
    arguments = {name: value for name, value in saved_model.items() if value is not None}
    if arguments and (suffix or not is_keras_2(model)):
        raise ArgumentError(
            f"{next(iter(arguments))}= is for the SavedModel folder of a tf_keras model. To serve "
            "a Keras 3 model, call get_model().export(path)."
        )
    if suffix == ".h5" or (not suffix and is_keras_2(model)):
        arguments["include_optimizer"] = include_optimizer
    elif not suffix:
        arguments["zipped"] = False
    with _temporary_path(suffix) as path:
        try:
            model.save(str(path), **arguments)
        except Exception as error:
            raise CheckpointError(
                f"Keras cannot save this model: {error}\nCall save_checkpoint instead, which works "
                "with any model."
            ) from error
        return _read_files(path)


def weight_files(model: Any, name: str, **options: Any) -> Files:
    """Saves the model's weights, and returns their files.

    Keras 3 has one format. In tf_keras the name decides, and may be the prefix of a checkpoint.
    """
    if not is_keras_2(model):
        suffix, options = ".weights.h5", {}
    else:
        suffix = next((s for s in (".weights.h5", *HDF5_SUFFIXES) if name.endswith(s)), "")
    with _temporary_path(suffix) as path:
        try:
            model.save_weights(str(path), **{k: v for k, v in options.items() if v is not None})
        except ValueError as error:
            raise CheckpointError(
                f"Keras cannot save this model's weights: {error}\nCall save_checkpoint instead, "
                "which works with any model."
            ) from None
        return _read_files(path)


def load_weights(model: Any, files: Files, **options: Any) -> None:
    """Loads the files into the model. Their content decides the format, and not their name."""
    if not weights_of(model):  # TensorFlow would defer the restore, and no snapshot would have it.
        raise CheckpointError(
            "The model has no weights until it is called. Pass sample_input= to load_weights."
        )
    content, suffix = files.get("", b""), ""
    if is_zip(content):
        suffix = ".keras"
    elif content:
        suffix = ".h5" if containers.has_layers_by_name(content) else ".weights.h5"
    optimizer = None if is_keras_2(model) else getattr(model, "optimizer", None)
    if optimizer is not None and model.built and not optimizer.built:
        optimizer.build(model.trainable_variables)  # Otherwise Keras 3 skips its saved state.
    with _temporary_path(suffix, files) as path:
        status = model.load_weights(str(path), **{k: v for k, v in options.items() if v})
        if status is not None:  # A TensorFlow checkpoint silently skips what does not match.
            status.expect_partial().assert_nontrivial_match()


def with_record(files: Files, record: bytes, *, has_preprocessor: bool) -> Files:
    """Adds orca's record: inside a single file, and otherwise as one more file.

    Keras would leave that file in place if it saved another model over this one. So a record with
    a preprocessor names the weights that it belongs to.
    """
    if "" in files:
        return {"": containers.with_record(files[""], record)}
    if has_preprocessor:
        record = containers.tied_to(record, _weights_file(files))
    return files | {_record_name(files): record}


def with_records(files: Mapping[str, bytes], record: Callable[[], bytes]) -> dict[str, bytes]:
    """Adds a record with a preprocessor to each model among a callback's files, keyed by path."""
    complete = dict(files)
    for path, content in files.items():
        is_one_file = path.endswith((".keras", *HDF5_SUFFIXES))
        ending = "" if is_one_file else next(filter(path.endswith, _WEIGHTS_FILES), None)
        if ending is not None:
            model = with_record({ending: content}, record(), has_preprocessor=True)
            complete |= {path.removesuffix(ending) + key: value for key, value in model.items()}
    return complete


def record_of(files: Files, source: str) -> bytes | None:
    """Returns orca's record, or None for the files of plain Keras."""
    if "" in files:
        return containers.record_of(files[""])
    record = files.get(name := _record_name(files))
    if record is not None and containers.is_tied_to_other(record, _weights_file(files)):
        raise CheckpointError(
            f"The weights in {source} have changed since their preprocessor was saved in "
            f"{source}{name}. If another model was saved over them, delete that file."
        )
    return record


def _weights_file(files: Files) -> bytes:
    return next((files[ending] for ending in _WEIGHTS_FILES if ending in files), b"")


def _record_name(files: Files) -> str:
    return f"{'.' if '.index' in files else '/'}{containers.RECORD_NAME}"


@dataclass(frozen=True, kw_only=True)
class SavedModel:
    """A whole model in any of Keras's formats, which each process loads for itself."""

    source: str
    files: Files = field(repr=False)
    custom_objects: Mapping[str, Any] | None = None
    compile: bool = True
    options: Any = None
    trusted: bool = False

    def load(self) -> Any:
        """Returns the model, loaded by the Keras that saved it."""
        with reading(self.source):
            suffix, version, config = self._inspect()
            library = KERAS_2 if version.startswith("2.") else KERAS_3
            keras = importlib.import_module(library)
            custom_objects = {**keras.utils.get_custom_objects(), **(self.custom_objects or {})}
            if not self.trusted and (code := find_code(config, custom_objects)):
                raise CheckpointError(
                    f"{self.source} holds {code}, and loading it runs code that the file chooses. "
                    "Pass trusted=True if you trust its source, or name your own classes and "
                    "functions in custom_objects=."
                )
            options = {} if self.options is None else {"options": self.options}
            with _temporary_path(suffix, self.files) as path:
                model = keras.models.load_model(
                    str(path), custom_objects, self.compile, safe_mode=not self.trusted, **options
                )
            if (library, suffix) == (KERAS_3, ".h5") and is_compiled(model):
                # Keras 3's HDF5 loader builds the optimizer for no weights, so it cannot train.
                with keras.utils.custom_object_scope(custom_objects):
                    model.compile_from_config(model.get_compile_config())
        return model

    def _inspect(self) -> tuple[str, str, Any]:
        """Returns the suffix of the format, the version of Keras, and the model's configuration."""
        if _SAVED_MODEL in self.files:
            return "", "2.", {"class_name": "SavedModel"}
        if "" not in self.files:
            version = json.loads(self.files["/metadata.json"])["keras_version"]
            return "", version, json.loads(self.files["/config.json"])
        content = self.files[""]
        suffix = ".keras" if is_zip(content) else ".h5"
        return suffix, *containers.version_and_config(content)


def find_code(config: Any, custom_objects: Mapping[str, Any]) -> str | None:
    """Describes the first thing in a model's configuration that would run code, if there is one.

    Keras's safe mode is not enough, since that of tf_keras skips HDF5 files and imports any module.
    """
    if not isinstance(config, dict | list):
        return None
    if isinstance(config, dict):
        kind, module = config.get("class_name"), config.get("module")
        if kind == "SavedModel":
            return "a TensorFlow program"
        if kind == "__lambda__" or config.get("function_type") in ("lambda", "function"):
            return "a Python function"
        name = config.get("config") if kind == "function" else config.get("registered_name") or kind
        is_foreign = isinstance(module, str) and module.partition(".")[0] not in (KERAS_3, KERAS_2)
        # Keras saves its own functions, such as activations, with the module "builtins".
        is_builtin = hasattr(builtins, str(name))
        is_stock_function = (module, kind) == ("builtins", "function") and not is_builtin
        if is_foreign and not is_stock_function and name not in custom_objects:
            return f"a reference to {module}.{name}"
    members = config.values() if isinstance(config, dict) else config
    return next(filter(None, (find_code(member, custom_objects) for member in members)), None)


@contextmanager
def reading(source: str) -> Iterator[None]:
    """Turns the various errors of Keras, h5py and zipfile for a bad file into a CheckpointError."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{source} is damaged, is another kind of file, or does not fit this model: "
            f"{type(error).__name__}: {error}\nCheck the path, and that the estimator has the "
            "model that was saved."
        ) from None


@contextmanager
def _temporary_path(suffix: str, files: Files | None = None) -> Iterator[Path]:
    """Yields a temporary path that holds the files, and mutes Keras's advice about formats."""
    with tempfile.TemporaryDirectory(prefix="orca-") as folder, warnings.catch_warnings():
        path = Path(folder, f"model{suffix}")
        for ending, content in (files or {}).items():
            (file := Path(f"{path}{ending}")).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        warnings.filterwarnings("ignore", "You are saving your model as an HDF5")
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        disabled = logging.root.manager.disable
        logging.disable(max(disabled, logging.WARNING))
        try:
            yield path
        finally:
            logging.disable(disabled)


def _read_files(path: Path) -> Files:
    """Returns the files that Keras has written at this path."""
    written = (file for file in path.parent.rglob("*") if file.is_file())
    return {
        str(file).removeprefix(str(path)): file.read_bytes()
        for file in written
        if str(file).startswith(str(path))
    }
