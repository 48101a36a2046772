"""Find and read a checkpoint's weights in any supported format, and save them in the standard format."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..filesystem.files import JsonObject, copy_permissions, write_json
from . import adapters, key_mapping, pytorch
from .families import BERT, Family
from .key_mapping import Tensors
from .model_directory import list_weight_files, stage_directory_update
from .source import CheckpointSource, PathLike

# The files to try, for each value of `use_safetensors`.
_STANDARD_FILES = {
    None: ("model.safetensors", "pytorch_model.bin"),
    True: ("model.safetensors",),
    False: ("pytorch_model.bin",),
}
_STATE_DICT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TRAINING_FILE_STEM = re.compile(r"training_(args|state)|optimizer|scheduler|rng_state.*")
_GOOGLE_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")


def read_tensors(source: CheckpointSource, family: Family = BERT, head: str = "") -> Tensors:
    """Return the tensors of `source` under their standard names.

    `family` gives the names that the checkpoint uses. Of that family's heads, only `head` is converted to BERT's names.
    A LoRA adapter is merged into the tensors.
    """
    adapter_settings = source.read_adapter_config()
    if adapter_settings is not None:
        adapters.check_adapter_settings(source, adapter_settings)
    with source.translate_archive_paths():
        tensors = key_mapping.standardize_keys(_read_tensors(source), family, head)
        if adapter_settings is not None:
            adapters.merge_adapter(tensors, source, adapter_settings, family, head)
    return tensors


def _read_tensors(source: CheckpointSource) -> Tensors:
    if source.weights_file is None:
        for name in _STANDARD_FILES[source.use_safetensors]:
            if path := source.find_own_file(name):
                return pytorch.read_file(path)
            if index_path := source.find_own_file(f"{name}.index.json"):
                return pytorch.read_shards(index_path, source)
        if base_source := source.base_source:
            tensors = _read_tensors(base_source)
            source.is_tensorflow = base_source.is_tensorflow
            return tensors
        if source.use_safetensors is not None:
            file_name = _STANDARD_FILES[source.use_safetensors][0]
            raise source.create_missing_file_error(
                f"{file_name}, which use_safetensors={source.use_safetensors} selects"
            )
    path = source.weights_file or _find_nonstandard_weights(source)
    prefix = path.with_name(_GOOGLE_SUFFIX.sub("", path.name))
    if Path(f"{prefix}.index").is_file():
        from . import tensorflow  # imports the checksum and Snappy libraries

        source.is_tensorflow = True
        return key_mapping.convert_google_keys(tensorflow.read_variables(prefix, key_mapping.is_google_weight))
    return pytorch.read_file(path)


def _find_nonstandard_weights(source: CheckpointSource) -> Path:
    """Return the only TensorFlow index or state dict file in a directory without a standard weights file."""
    paths = sorted(source.directory.iterdir()) if source.directory else []
    candidates = [path for path in paths if path.suffix == ".index"]
    if not candidates:
        candidates = [
            path
            for path in paths
            if path.suffix in _STATE_DICT_SUFFIXES and not _TRAINING_FILE_STEM.fullmatch(path.stem)
        ]
    if not candidates:
        raise source.create_missing_file_error(
            "weights (model.safetensors, pytorch_model.bin or a TensorFlow .ckpt.index)"
        )
    matches = [re.fullmatch(r"model\.ckpt-(\d+)\.index", path.name) for path in candidates]
    if all(matches):  # the checkpoints of one training run: use the last, as TensorFlow does
        last_step = max(int(match[1]) for match in matches if match)
        return candidates[0].with_name(f"model.ckpt-{last_step}.index")
    if len(candidates) > 1:
        names = ", ".join(path.name for path in candidates)
        raise ValueError(f"{source.name} contains several checkpoints: pass the path of one of {names}")
    return candidates[0]


def save_checkpoint(
    directory: PathLike,
    config: JsonObject,
    tensors: Tensors,
    safe_serialization: bool = True,
    max_shard_size: int | str | None = None,
) -> None:
    """Write `config` and `tensors` to `directory`, and delete the weights, shards and adapter of the previous model.

    The weights file is model.safetensors, or pytorch_model.bin with `safe_serialization=False`. It is split into shards
    if it exceeds `max_shard_size`, which is a number of bytes or a string such as "200MB".
    """
    unshared_tensors = {}
    storage_addresses = set()
    for name, tensor in tensors.items():  # safetensors rejects tensors that share memory, as tied weights do
        tensor = tensor.detach().cpu().contiguous()
        unshared_tensors[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storage_addresses else tensor
        storage_addresses.add(tensor.untyped_storage().data_ptr())
    file_name = _STANDARD_FILES[bool(safe_serialization)][0]
    shards = _split_into_shards(unshared_tensors, file_name, max_shard_size)
    stale_names: list[str] = []
    with stage_directory_update(directory, stale_names) as staging:
        stale_names += list_weight_files(Path(directory))
        write_json(staging / "config.json", config)
        for shard_name, shard in shards.items():
            try:
                write_tensors(staging / shard_name, shard)
            except (SafetensorError, RuntimeError) as error:
                raise OSError(f"the model's weights could not be written to {directory}: {error}") from error
            copy_permissions(staging / "config.json", staging / shard_name)  # safetensors ignores the umask
        if len(shards) > 1:
            metadata = {"total_size": sum(tensor.nbytes for tensor in unshared_tensors.values())}
            weight_map = {name: shard_name for shard_name, shard in shards.items() for name in shard}
            write_json(staging / f"{file_name}.index.json", {"metadata": metadata, "weight_map": weight_map})


def _split_into_shards(tensors: Tensors, file_name: str, max_shard_size: int | str | None) -> dict[str, Tensors]:
    """Return the tensors of each file. A single file has the name `file_name`."""
    if max_shard_size is None:
        return {file_name: tensors}
    from huggingface_hub import split_torch_state_dict_into_shards

    pattern = file_name.replace(".", "{suffix}.")
    split = split_torch_state_dict_into_shards(tensors, filename_pattern=pattern, max_shard_size=max_shard_size)
    return {
        shard_name: {name: tensors[name] for name in names} for shard_name, names in split.filename_to_tensors.items()
    }


def write_tensors(path: Path, tensors: Tensors) -> None:
    """Write `tensors` to `path`, as a safetensors file if it has that suffix, and otherwise with `torch.save`."""
    if path.suffix == ".safetensors":
        save_file(tensors, path, {"format": "pt"})
    else:
        torch.save(tensors, path)
