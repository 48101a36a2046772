"""Readers for safetensors files and pickled state dicts, single or sharded."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..filesystem.files import check_not_lfs_pointer, read_json
from .source import CheckpointSource

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")  # under which training scripts store the weights


def read_file(path: Path) -> dict[str, torch.Tensor]:
    """Return the tensors in the safetensors or `torch.save` file `path`."""
    check_not_lfs_pointer(path)
    if path.suffix == ".safetensors":
        try:
            return load_file(path, backend="pread")  # with mmap, rewriting the file would change the model
        except (SafetensorError, RuntimeError, KeyError) as error:
            raise ValueError(f"{path} is truncated, corrupt or not a safetensors file: {error}") from error
    content = load_pickle_safely(path)
    for key in _STATE_DICT_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping):
        raise ValueError(f"{path} contains a {type(content).__name__}, not a state dict")
    return {str(name): tensor for name, tensor in content.items() if isinstance(tensor, torch.Tensor)}


def load_pickle_safely(path: Path) -> Any:
    """Load the `torch.save` file `path` without running any code from it."""
    try:
        if zipfile.is_zipfile(path):  # torch writes checksums, but does not verify them
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > 100 * path.stat().st_size:
                    raise ValueError("it would unpack to over 100 times its size")
                has_checksums = all(member.CRC for member in archive.infolist() if member.file_size)
                if has_checksums and (corrupt_name := archive.testzip()):
                    raise ValueError(f"{corrupt_name} fails its checksum")
        # Lightning and many scripts store their arguments as a Namespace, which only contains data.
        data_classes = [cls for cls in (argparse.Namespace,) if cls not in torch.serialization.get_safe_globals()]
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(list(data_classes)):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "zipfile format" in str(error):
            raise ValueError(
                f"{path} is truncated, or in the format from before PyTorch 1.6, which torch {torch.__version__} "
                "cannot load safely. If you trust it, run `minibert convert` on it with torch 2.14 or earlier"
            ) from error
        match = re.search(r"GLOBAL ([\w.]+)", str(error))
        cause = f"contains Python objects ({match[1]})" if match else "is corrupt, or contains Python objects"
        raise ValueError(
            f"{path} {cause}, which are not loaded because they could run code. "
            "Save `model.state_dict()` instead of the model"
        ) from error
    except Exception as error:  # a corrupt pickle can raise almost any exception
        raise ValueError(
            f"{path} is truncated, corrupt or not a PyTorch file: {str(error).partition('. ')[0]}"
        ) from error


def read_shards(index_path: Path, source: CheckpointSource) -> dict[str, torch.Tensor]:
    """Return the tensors of all files of `source` that the index at `index_path` lists."""
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ValueError(f"{index_path} has no weight_map from tensor names to files")
    tensors: dict[str, torch.Tensor] = {}
    for name in sorted(set(weight_map.values())):
        if any(character in name for character in "/\\:\0") or name in ("", ".."):
            raise ValueError(f"{index_path} names {name!r}, which is outside its directory")
        path = source.find_own_file(name)
        if path is None:
            raise source.create_missing_file_error(f"{name}, which {index_path.name} lists")
        tensors |= read_file(path)
    return tensors
