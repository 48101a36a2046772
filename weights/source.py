"""Locate a checkpoint's files: in a directory, next to a weights file, in a zip archive, or on the Hugging Face hub."""

import os
import re
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple, TypedDict, Unpack

from ..compatibility.keywords import accept_source_keywords
from ..filesystem.files import JsonObject, read_json
from ..filesystem.transaction import Result
from .families import get_family
from .model_directory import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILES,
    OLD_TOKENIZER_FILES,
    VOCABULARY_FILES,
    PathLike,
    read_model_consistently,
)

if TYPE_CHECKING:
    from .hub import HubModel

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download", "subfolder")
MAX_EXTRACTED_BYTES = 32 * 2**30
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CHECKPOINT_FILE = re.compile(r".*\.(json|txt|index|data-\d+-of-\d+|safetensors|bin|pt|pth)|checkpoint")
_ADAPTER_HEADS = {  # for each `task_type` of PEFT
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
# The files that an adapter never takes from its base model. The files of a tokenizer come from only one of them.
_UNINHERITED_FILES = (*ADAPTER_FILES, *VOCABULARY_FILES, *OLD_TOKENIZER_FILES, "tokenizer_config.json", "merges.txt")


class HubOptions(TypedDict, total=False):
    """The keywords of `from_pretrained` that control requests to the hub."""

    revision: str | None
    cache_dir: str | Path | None
    token: str | bool | None
    local_files_only: bool
    force_download: bool


class PinnedHubOptions(HubOptions, total=False):
    """The keywords with which `CheckpointSource` opens the same files again."""

    subfolder: str


class SentenceModule(NamedTuple):
    """One module of a sentence-transformers model."""

    module_type: str  # such as "Transformer" or "Pooling"
    entry: JsonObject  # its object in modules.json, whose "path" is the module's directory


class CheckpointSource:
    """The location of one checkpoint.

    `name` is a directory, a weights file, a TensorFlow checkpoint prefix, a zip archive or a model name on the hub.
    `subfolder` selects a subdirectory of it. The attribute `folder` is None for a model on the hub, and `weights_file`
    is set if `name` is a weights file or a prefix.
    """

    def __init__(self, name: PathLike, subfolder: str = "", **hub_options: Unpack[HubOptions]) -> None:
        self.name = os.fspath(name)
        self.subfolder = subfolder
        self.hub_options = hub_options
        self.directory: Path | None = None
        self.weights_file: Path | None = None
        self._extraction_directory: Path | None = None
        self.ignores_adapter = False
        self.use_safetensors: bool | None = None  # None accepts every format
        self.is_tensorflow = False
        self._is_being_read = False
        path = Path(name).expanduser()
        if path.is_dir():
            self.directory = path / subfolder
        elif path.is_file() and path.suffix.lower() == ".zip":
            self.directory = self._extract_archive(path) / subfolder
        elif path.is_file() or Path(f"{path}.index").is_file():
            self.directory = path.parent
            self.weights_file = None if path.name in ADAPTER_FILES else path
        elif not isinstance(name, str) or not _HUB_NAME.fullmatch(name) or name.endswith(".onnx"):
            raise FileNotFoundError(f"{name}: no such file or directory. {_describe_directory(path.parent)}")
        if self.directory is not None and hub_options.get("revision") not in (None, "main"):
            raise ValueError(f"`revision` does not apply to {name}, which is a local path")

    @classmethod
    def open(cls, name: "PathLike | CheckpointSource", options: JsonObject) -> "CheckpointSource":
        """Return the source for `name`, and remove from `options` the keywords that apply to the source."""
        accept_source_keywords.translate_keywords(options)
        hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        source = name if isinstance(name, CheckpointSource) else cls(name, **hub_options)
        source.ignores_adapter |= bool(options.pop("ignore_adapter", False))
        if options.pop("trust_remote_code", False) and "auto_map" in source.read_config(required=False):
            raise ValueError(f"{source.name} includes code of its own, which minibert does not run")
        return source

    @property
    def onnx_file(self) -> Path | None:
        return self.weights_file if self.weights_file and self.weights_file.suffix.lower() == ".onnx" else None

    @property
    def pinned_hub_options(self) -> PinnedHubOptions:
        """The keywords that open the same files again. The token is omitted, because a model may be pickled."""
        options = PinnedHubOptions(subfolder=self.subfolder)
        if "cache_dir" in self.hub_options:
            options["cache_dir"] = self.hub_options["cache_dir"]
        if "local_files_only" in self.hub_options:
            options["local_files_only"] = self.hub_options["local_files_only"]
        if self.directory is None:
            options["revision"] = self._hub_model.commit
        return options

    def read_consistently(self, read: Callable[[], Result]) -> Result:
        """Call `read` so that all files that it reads belong to one model, even during a concurrent save."""
        if self.directory is None or self._is_being_read:
            return read()
        self._is_being_read = True
        try:
            return read_model_consistently(self.directory, read)
        finally:
            self._is_being_read = False

    def find_file(self, filename: str, at_root: bool = False) -> Path | None:
        """Return the local path of `filename` after downloading it if necessary, or None if there is no such file.

        `filename` is relative to the encoder's directory, or to the checkpoint's root if `at_root` is true. An adapter
        without config.json inherits the files of its base model, except for those of the tokenizer.
        """
        path = self.find_own_file(filename, at_root)
        if path or filename in _UNINHERITED_FILES or self.find_own_file("config.json") or not self.base_source:
            return path
        return self.base_source.find_file(filename, at_root)

    def find_own_file(self, filename: str, at_root: bool = False) -> Path | None:
        """Like `find_file`, but never return a file of an adapter's base model."""
        if self.onnx_file:
            raise ValueError(
                f"{self.name} is an ONNX file, which can only predict: pass the directory that it was exported from"
            )
        name = PurePosixPath("" if at_root else self._encoder_subdirectory, filename)
        if self.directory is None:
            return self._hub_model.find_file(str(self.subfolder / name))
        return self.directory / name if (self.directory / name).is_file() else None

    @cached_property
    def _encoder_subdirectory(self) -> str:
        """The encoder's directory relative to the root. Early releases of sentence-transformers used 0_Transformer."""
        with self.translate_archive_paths():
            config_path = self.find_own_file("config.json", at_root=True)
            if config_path and read_json(config_path).keys() - {"__version__"}:
                return ""
        if self.find_own_file("bert_config.json", at_root=True):
            return ""
        modules = _read_modules(self.find_own_file("modules.json", at_root=True))
        return next((entry["path"] for module_type, entry in modules if module_type == "Transformer"), "")

    @cached_property
    def _hub_model(self) -> "HubModel":
        from .hub import HubModel

        try:
            return HubModel(self.name, self.subfolder, **self.hub_options)
        except FileNotFoundError as error:
            parent = Path(self.name).parent
            raise FileNotFoundError(f"{error} {_describe_directory(parent)}" if parent.is_dir() else error) from None

    def read_json(self, filename: str, at_root: bool = False) -> JsonObject:
        """Parse the file that `find` returns. A missing file gives an empty dict."""
        path = self.find_file(filename, at_root)
        return read_json(path) if path else {}

    def read_saved_config(self) -> JsonObject | None:
        """Parse config.json or bert_config.json. Return None if both are missing."""
        path = self.find_file("config.json") or self.find_file("bert_config.json")
        with self.translate_archive_paths():
            return read_json(path) if path else None

    def read_config(self, required: bool = True) -> JsonObject:
        """Return the saved config, with the head of its adapter. Without one, raise if `required`, or return {}."""
        config = self.read_saved_config()
        if config is None and required:
            raise self.create_missing_file_error("config.json or bert_config.json")
        if config and (head := _ADAPTER_HEADS.get(str((self.read_adapter_config() or {}).get("task_type")))):
            config["architectures"] = [get_family(config).class_prefix + head]
        return config or {}

    def read_adapter_config(self) -> JsonObject | None:
        """Return the settings of the PEFT adapter to apply, or None if there is none or it is ignored."""
        path = None if self.ignores_adapter else self.find_own_file(ADAPTER_CONFIG_FILE)
        return read_json(path) if path else None

    @cached_property
    def base_source(self) -> "CheckpointSource | None":
        """The model that this checkpoint's PEFT adapter was trained on, or None if it has no adapter."""
        path = self.find_own_file(ADAPTER_CONFIG_FILE)
        if path is None:
            return None
        settings = read_json(path)
        base_name = settings.get("base_model_name_or_path")
        advice = f"Set base_model_name_or_path in {ADAPTER_CONFIG_FILE} to the model that the adapter was trained on"
        if not base_name or not isinstance(base_name, str):
            raise ValueError(f"{self.name} has a PEFT adapter that names no base model. {advice}")
        try:
            hub_options = self.hub_options | HubOptions(revision=settings.get("revision"))
            base_source = CheckpointSource(base_name, **hub_options)
            has_adapter = base_source.find_own_file(ADAPTER_CONFIG_FILE) is not None
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} has a PEFT adapter whose base model is missing. {advice}. {error}"
            ) from None
        if has_adapter:
            raise ValueError(
                f"{self.name} has a PEFT adapter whose base model {base_name} has one too. Load that model, with "
                f"ignore_adapter=True if it was used without its adapter, and save it to a new directory. {advice}"
            )
        base_source.use_safetensors = self.use_safetensors
        return base_source

    def get_tokenizer_source(self) -> "CheckpointSource":
        """Return this source, or the base model's if this is an adapter without a vocabulary."""
        return self if any(map(self.find_own_file, VOCABULARY_FILES)) else self.base_source or self

    def read_modules(self) -> list[SentenceModule]:
        """Return the modules of a sentence-transformers model, or an empty list for any other checkpoint."""
        return _read_modules(self.find_file("modules.json", at_root=True))

    @contextmanager
    def translate_archive_paths(self) -> Iterator[None]:
        """Replace the temporary extraction directory with the zip archive's path in error messages."""
        try:
            yield
        except (ValueError, FileNotFoundError) as error:
            if self._extraction_directory is None:
                raise
            raise ValueError(str(error).replace(str(self._extraction_directory), self.name)) from error

    def create_missing_file_error(self, description: str) -> FileNotFoundError:
        """Return the error for the missing file that `description` names."""
        if self.directory is None:
            return FileNotFoundError(f"{self.name} is not a directory, and has no {description} on the hub")
        return FileNotFoundError(f"{self.name} has no {description}. {_describe_directory(self.directory)}")

    def _extract_archive(self, path: Path) -> Path:
        """Extract into a temporary directory that is deleted with this object, and return the config's directory."""
        directory = Path(tempfile.mkdtemp(prefix="minibert-"))
        self._extraction_directory = directory
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        try:
            with zipfile.ZipFile(path) as archive:
                members = [
                    member
                    for member in archive.infolist()
                    if _CHECKPOINT_FILE.fullmatch(PurePosixPath(member.filename).name)
                ]
                size = sum(member.file_size for member in members)
                if size > min(MAX_EXTRACTED_BYTES, 100 * path.stat().st_size + 2**24):  # weights barely compress
                    raise zipfile.BadZipFile(f"it would unpack to {size:,} bytes")
                archive.extractall(directory, members)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, ValueError) as error:
            raise ValueError(f"{path}: cannot be unzipped ({error})") from error
        config_paths = [*directory.rglob("config.json"), *directory.rglob("bert_config.json")]
        return min(config_paths, key=lambda config_path: len(config_path.parts)).parent if config_paths else directory


def _read_modules(path: Path | None) -> list[SentenceModule]:
    entries = read_json(path, list) if path else []
    if not all(isinstance(entry, dict) and _is_plain_name(entry.get("path")) for entry in entries):
        raise ValueError(f"{path}: each module must be an object, with a path inside this directory")
    return [SentenceModule(_get_module_type(str(entry.get("type"))), entry) for entry in entries]


def _get_module_type(import_path: str) -> str:
    """Return the class name of a built-in sentence-transformers module. Other types never equal such a name."""
    if import_path.startswith("sentence_transformers."):
        return import_path.rpartition(".")[2]
    return f"{import_path:.100} (custom code)"


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[\w-]*", name) is not None


def _describe_directory(directory: Path) -> str:
    if not directory.is_dir():
        return f"There is no directory {directory}."
    names = sorted(entry.name for entry in directory.iterdir() if not entry.name.startswith("."))
    return f"Found in {directory}: {', '.join(names[:20]) or 'nothing'}{', ...' if len(names) > 20 else ''}"
