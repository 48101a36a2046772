"""One commit of a model on the Hugging Face hub. A file is absent only if the hub has reported that.

huggingface_hub makes every request, with its own timeouts and retries, and is the only writer of its cache.
"""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TypedDict

import huggingface_hub
from huggingface_hub import constants, errors

from ..filesystem.files import read_json

_ROOT_FILES = ("config.json", "bert_config.json", "modules.json", "adapter_config.json")  # a model has at least one


class _RequestOptions(TypedDict):
    cache_dir: str | Path | None
    token: str | bool | None
    local_files_only: bool


class HubModel:
    """A repository whose revision is resolved with one request. Later lookups use the cache where possible."""

    def __init__(
        self,
        name: str,
        subfolder: str = "",
        revision: str | None = None,
        cache_dir: str | Path | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        force_download: bool = False,
    ) -> None:
        self.name = name
        self.revision = revision or "main"
        self.is_offline = local_files_only or constants.HF_HUB_OFFLINE
        self.force_download = force_download and not self.is_offline
        self.cache_directory = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
        self.options = _RequestOptions(cache_dir=self.cache_directory, token=token, local_files_only=self.is_offline)
        self.root_files = [str(PurePosixPath(subfolder, filename)) for filename in _ROOT_FILES]
        self.paths: dict[str, Path | None] = {}
        try:
            self.snapshot_directory = self._resolve_snapshot()
        except Exception as error:  # the HTTP library's errors have no base class in common with the hub's
            error_class, cause = self._classify_error(error)
            raise error_class(f"{name}: no such directory, and {cause}.") from error
        self.commit = self.snapshot_directory.name

    def _resolve_snapshot(self) -> Path:
        """Request the config by the revision's name, so that huggingface_hub records the commit for offline use."""
        config_name = self.root_files[0]
        try:
            path = self._download_file(config_name, self.revision)
        except errors.EntryNotFoundError as error:
            if _get_status(error) != 404 and not self.is_offline:
                raise
            return self._download_root_files(self.revision)
        self.paths[config_name] = path
        return path.parents[config_name.count("/")]

    def _download_file(self, filename: str, revision: str) -> Path:
        path = huggingface_hub.hf_hub_download(
            self.name, filename, revision=revision, force_download=self.force_download, **self.options
        )
        return Path(path)

    def _download_root_files(self, revision: str) -> Path:
        """Return the snapshot directory. Recent releases of huggingface_hub also cache the commit's list of files."""
        # It warns if no file matches, so request the config again, or else every file that can replace it.
        patterns = self.root_files[:1] if self.paths.get(self.root_files[0]) else self.root_files
        path = huggingface_hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns, **self.options)
        return Path(path)

    def _read_cached_listing(self) -> set[str] | None:
        if hasattr(huggingface_hub, "get_cached_repo_tree"):
            with suppress(errors.CachedRepoTreeNotFoundError):
                tree = huggingface_hub.get_cached_repo_tree(
                    self.name, revision=self.commit, cache_dir=self.cache_directory
                )
                return {entry.path for entry in tree}
        # Earlier releases of minibert stored the list here, and an offline machine has no other record.
        path = self.snapshot_directory.parents[1] / ".no_exist" / self.commit / "minibert-files.json"
        return set(read_json(path, list)) if path.is_file() else None

    def _fetch_listing(self) -> set[str]:
        if hasattr(huggingface_hub, "get_cached_repo_tree"):
            self._download_root_files(self.commit)
        return self._read_cached_listing() or set(
            huggingface_hub.list_repo_files(self.name, revision=self.commit, token=self.options["token"])
        )

    def find_file(self, filename: str) -> Path | None:
        """Return the file's local path after downloading it if necessary, or None if the commit has no such file."""
        if filename not in self.paths:
            try:
                self.paths[filename] = self._fetch_file(filename)
            except Exception as error:
                raise self._create_file_error(filename, error) from error
        return self.paths[filename]

    def _fetch_file(self, filename: str) -> Path | None:
        cached = huggingface_hub.try_to_load_from_cache(self.name, filename, self.cache_directory, self.commit)
        if isinstance(cached, str) and not self.force_download:
            return Path(cached)
        listing = self._read_cached_listing()
        is_recorded_absent = cached is not None and not isinstance(cached, str)
        if is_recorded_absent if listing is None else filename not in listing:
            return None
        try:
            return self._download_file(filename, self.commit)
        except errors.EntryNotFoundError as error:
            # A proxy or a mirror can return 404 for other reasons, so the list of files decides.
            if _get_status(error) != 404 or filename in self._fetch_listing():
                raise
            return None

    def _create_file_error(self, filename: str, error: Exception) -> OSError:
        if self.is_offline:
            return FileNotFoundError(
                f"{self.name}: {filename} is not in the cache, and offline mode makes no request to the hub. Load the "
                f"model once online. If the cached copy is complete, you can also load {self.snapshot_directory}"
            )
        error_class, cause = self._classify_error(error)
        if error_class is PermissionError:
            return PermissionError(f"{self.name}: {cause}")
        return OSError(f"{self.name}: the download of {filename} failed ({_summarize_error(error)}): try again")

    def _classify_error(self, error: Exception) -> tuple[type[OSError], str]:
        """Return the class of the error to raise, and the cause for its message."""
        status = _get_status(error)
        if self.is_offline:
            return FileNotFoundError, "the model is not in the cache, and offline mode makes no request to the hub"
        if isinstance(error, errors.GatedRepoError):
            return PermissionError, "the model is gated: accept its terms on the hub, then log in or set HF_TOKEN"
        if isinstance(error, errors.RevisionNotFoundError):
            return FileNotFoundError, f"the model on the hub has no revision {self.revision!r}"
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            revision = "" if self.revision == "main" else f" at the revision {self.revision!r}"
            return FileNotFoundError, f"the hub has no such model{revision}, or it is private and needs HF_TOKEN"
        if status:
            return ConnectionError, f"the hub returned HTTP status {status}"
        return ConnectionError, f"the request to the hub failed ({_summarize_error(error)})"


def _get_status(error: BaseException | None) -> int | None:
    """Return the HTTP status of `error`, or of the error that caused it."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _get_status(error.__cause__)


def _summarize_error(error: BaseException) -> str:
    cause = error.__cause__ or error
    first_line = str(cause).strip().partition("\n")[0]
    return f"{first_line or type(cause).__name__:.200}"
