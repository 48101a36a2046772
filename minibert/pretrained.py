"""The base class of the BERT models, which loads, saves, resizes and prunes them."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import loading, pooling
from .acceleration.eligibility import BUILTIN_CLASSES
from .acceleration.layers import get_initial_std, initialize_weights, is_initialization_enabled, select_features
from .acceleration.layout import LayoutName
from .compatibility import peft_names
from .compatibility.keywords import KeywordRules, accept_saving_keywords, accept_source_keywords
from .compatibility.model_methods import TransformersModelMethods
from .config import BertConfig, convert_config
from .trainer_compatibility import create_trainer_class_property
from .validation import check_layout
from .weights import checkpoint, parameter_order
from .weights.families import NameConverter, get_builtin_head, get_family
from .weights.key_mapping import DECODER_KEY, WRAPPER_ATTRIBUTES, Tensors, remove_wrapper_names, rename_layer_norm
from .weights.source import CheckpointSource, PathLike

log = logging.getLogger("minibert")


def create_activation(name: str) -> nn.Module:
    """Return the module for a value of `config.hidden_act`."""
    if name.startswith("gelu"):
        return nn.GELU("none" if name == "gelu" else "tanh")
    return {"relu": nn.ReLU, "silu": nn.SiLU, "swish": nn.SiLU, "tanh": nn.Tanh}[name]()


class BertPreTrainedModel(TransformersModelMethods):
    """The base of BertModel and the heads. Subclass it, with the encoder as `self.bert`, for a head of your own."""

    base_model_prefix = "bert"
    name_or_path = ""
    layout: LayoutName = "auto"  # the default for calls without `layout`
    batch_invariant = False  # see acceleration/packing.py
    kernels: ModuleType | None = None  # see acceleration/cuda/triton_loader.py
    _head_name = ""  # the key under which a model family lists its names for this head's tensors
    _keys_to_ignore_on_load_unexpected: Sequence[str] | None = None  # regular expressions

    # Attributes that transformers' Trainer reads.
    __class__ = create_trainer_class_property("PreTrainedModel")
    main_input_name = "input_ids"
    accepts_loss_kwargs = False
    _trainer_parameter_order: tuple[str, ...] | None = None  # the order in the checkpoint that Trainer resumes

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = convert_config(config)
        self.new_parameters: Tensors = {}  # the initial values of those that the checkpoint did not supply

    @property
    def base_model(self) -> Any:
        return getattr(self, "bert", self)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        parameters = {parameter for parameter in self.parameters() if parameter.requires_grad or not only_trainable}
        if exclude_embeddings:
            parameters -= {module.weight for module in self.modules() if isinstance(module, nn.Embedding)}
        return sum(parameter.numel() for parameter in parameters)

    def _init_weights(self, module: nn.Module) -> None:
        """Initialize `module`, unless it is a built-in layer, which is initialized on creation."""
        if (type(module) is nn.Linear or type(module) is nn.Embedding) and get_initial_std(module) is None:
            initialize_weights(module, self.config.initializer_range)

    def post_init(self) -> None:
        """Call `_init_weights` on each module that did not come from a checkpoint."""
        if is_initialization_enabled.get():  # otherwise from_pretrained initializes the new modules
            self.apply(lambda module: None if hasattr(module, "is_loaded") else self._init_weights(module))
        self.tie_weights()

    init_weights = post_init

    @classmethod
    @accept_source_keywords
    def from_pretrained(
        cls, name: PathLike | CheckpointSource, *arguments: object, layout: LayoutName = "auto", **options: Any
    ) -> Self:
        """Load a model in eval mode.

        `name` is a hub name, a directory, a weights file, a TensorFlow checkpoint prefix or a zip archive. A LoRA
        adapter is merged into its base model.
        `layout="packed"` skips padding in every call, for heads that never read padded positions. Other keywords are
        `config`, `dtype`, `ignore_mismatched_sizes`, `ignore_custom_modules` and `ignore_adapter`; the hub's, such as
        `revision`; settings of the config, such as `num_labels`; and those of this class's `__init__`.
        """
        check_layout(layout)
        source = CheckpointSource.open(name, options)
        model = source.read_consistently(lambda: loading.load_model(cls, source, *arguments, **options))
        for module in model.modules():
            if isinstance(module, BertPreTrainedModel) and layout != "auto":
                module.layout = layout
        if untrained := model.find_untrained_modules():
            log.warning("%s does not supply %s: newly initialized, to be trained", source.name, ", ".join(untrained))
        return model

    @classmethod
    @KeywordRules(ignored=("attn_implementation", "trust_remote_code"))
    def from_config(cls, config: BertConfig, **options: object) -> Self:
        """Create a model with random weights. `options` are passed to the constructor."""
        return cls(config, **options)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Use torch's order, except for transformers' Trainer: see weights/parameter_order.py."""
        parameters = super().named_parameters(prefix, recurse, remove_duplicate)
        if torch.compiler.is_compiling() or not parameter_order.is_trainer_frame(sys._getframe(1)):
            return parameters
        return parameter_order.sort_for_trainer(self, parameters, self._trainer_parameter_order)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Use torch's names. PEFT calls this method before it adds an adapter: see compatibility/peft_names.py."""
        if not torch.compiler.is_compiling() and peft_names.is_injection_frame(caller := sys._getframe(1)):
            modules = dict(super().named_modules())
            peft_names.prepare_injection(caller, modules, self.get_output_embeddings(), self._create_name_converter())
        return super().named_modules(memo, prefix, remove_duplicate)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """Also accept the keys of a saved file, which transformers' Trainer passes."""
        if parameter_order.is_trainer_frame(caller := sys._getframe(1)):
            self._trainer_parameter_order = parameter_order.match_checkpoint_order(self, caller)
        return super().load_state_dict(self._convert_to_canonical_keys(state_dict), strict, assign)

    def _convert_to_canonical_keys(self, state: Mapping[str, Tensor]) -> Tensors:
        layer = self._create_pooling_layer()
        if self.config.model_type == "bert" and not layer and not any("LayerNorm.gamma" in name for name in state):
            return state if isinstance(state, dict) else dict(state)
        converter = self._create_name_converter()
        names = {converter.convert_to_family(name): name for name in reversed([*self.state_dict(), *layer])}
        tensors = {names.get(rename_layer_norm(name), name): tensor for name, tensor in state.items()}
        pooling.remove_pooling_layer(tensors, layer)
        return tensors

    def _create_pooling_layer(self) -> Tensors:
        """Return the tensors that represent `self.mean_pooling` in a file, if the model has that module."""
        if getattr(self, "mean_pooling", None) is None:
            return {}
        return pooling.create_pooling_layer(self.config, len(self.base_model.encoder.layer))

    def _create_name_converter(self) -> NameConverter:
        return NameConverter(get_family(self.config), self._head_name, is_base_model=self.base_model is self)

    def find_untrained_modules(self) -> list[str]:
        """Return the modules that the checkpoint did not supply, and that still have their initial weights."""
        parameters = dict(self.named_parameters()) if self.new_parameters else {}
        is_untrained: dict[str, bool] = {}
        for name, initial in self.new_parameters.items():
            path = name.rpartition(".")[0] or name
            is_unchanged = name in parameters and torch.equal(parameters[name].detach().to(initial), initial)
            is_untrained[path] = is_untrained.get(path, True) and is_unchanged
        return [path for path in is_untrained if is_untrained[path]]

    def find_custom_modules(self) -> dict[str, str]:
        """Return {path: class name} for the modules that the config alone would not build."""
        family = get_family(self.config)
        hidden_act = self.config.hidden_act
        custom_modules = {}
        activation_names = {"activation": family.pre_classifier_act, "intermediate_act_fn": hidden_act}
        activation_names["transform_act_fn"] = family.masked_lm_act or hidden_act
        for path, module in self.named_modules(prefix="bert" if self.base_model is self else ""):
            if any(name in WRAPPER_ATTRIBUTES for name, _ in module.named_children()):
                continue  # the module that it wraps is listed next
            path = remove_wrapper_names(path)
            name = path.rpartition(".")[2]
            module_class = _get_unsharded_class(module)
            # accelerate wraps the model's own forward, which changes no result.
            is_patched = module is not self and bool(vars(module).keys() & {"forward", "split_heads"})
            has_other_activation = name in activation_names and repr(module) != repr(
                create_activation(activation_names[name])
            )
            if module_class not in BUILTIN_CLASSES or is_patched or has_other_activation:
                custom_modules[path] = module_class.__name__
        return custom_modules

    @property
    def _keys_to_ignore_on_save(self) -> list[str]:
        """The duplicate keys of tied tensors."""
        if not self._get_masked_lm_head():
            return []
        bias = "cls.predictions.decoder.bias"
        return [bias, DECODER_KEY] if self.config.tie_word_embeddings else [bias]

    def _get_state_to_save(self, state: Tensors | None = None) -> Tensors:
        tied_keys = self._keys_to_ignore_on_save
        return {name: tensor for name, tensor in (state or self.state_dict()).items() if name not in tied_keys}

    @accept_saving_keywords
    def save_pretrained(
        self,
        folder: PathLike,
        is_main_process: bool = True,
        state_dict: Tensors | None = None,
        save_function: object = None,  # accelerate's examples pass it; it is not called
        safe_serialization: bool = True,  # False writes pytorch_model.bin; the Trainer of transformers 4 passes it
        max_shard_size: int | str | None = None,
    ) -> None:
        """Write config.json and model.safetensors to the directory `folder`, in the format of transformers.

        Nothing is written unless `is_main_process` is true. `state_dict` replaces the model's own tensors. Weights
        that exceed `max_shard_size`, which is a number of bytes or a string such as "200MB", are split into shards.
        """
        if not is_main_process:
            return
        family = get_family(self.config)
        class_name = _get_unsharded_class(self).__name__
        head = get_builtin_head(class_name)
        config = self.config.to_dict()
        config["architectures"] = [family.class_prefix + head if head else class_name]
        config.get("minibert", {}).pop(pooling.MARKER, None)
        if pooling_layer := self._create_pooling_layer():
            config.setdefault("minibert", {})[pooling.MARKER] = True
        config["dtype"] = str(self.dtype).removeprefix("torch.")
        if isinstance(layers := getattr(getattr(self.base_model, "encoder", None), "layer", None), nn.ModuleList):
            key = family.config_keys.get("num_hidden_layers", "num_hidden_layers")
            config[key] = len(layers) + bool(pooling_layer)  # layers may have been removed
        if head == "ForQuestionAnswering":  # transformers would take another task's labels for this head's two
            del config["id2label"], config["label2id"]
        config.pop("torch_dtype", None)
        config.pop(loading.CUSTOM_MODULES, None)
        if custom := self.find_custom_modules():
            config[loading.CUSTOM_MODULES] = custom
        state = {remove_wrapper_names(name): tensor for name, tensor in (state_dict or self.state_dict()).items()}
        state = self._get_state_to_save(state) | {name: tensor.to(self.dtype) for name, tensor in pooling_layer.items()}
        if any(hasattr(tensor, "full_tensor") for tensor in state.values()):
            raise ValueError(
                "the model's weights are sharded: call torch.distributed.checkpoint.state_dict.get_model_state_dict("
                "model, options=StateDictOptions(full_state_dict=True)) in every process, and pass it as state_dict"
            )
        if DECODER_KEY in state:  # without tying, transformers reads the bias from here
            state["cls.predictions.decoder.bias"] = state["cls.predictions.bias"]
        converter = self._create_name_converter()
        tensors = {converter.convert_to_family(name): tensor for name, tensor in state.items()}
        checkpoint.save_checkpoint(folder, config, tensors, safe_serialization, max_shard_size)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.base_model.embeddings.word_embeddings

    @KeywordRules(aliases={"value": "embeddings"})
    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.base_model.embeddings.word_embeddings = embeddings
        self.config.vocab_size = embeddings.num_embeddings
        self.tie_weights()

    def get_output_embeddings(self) -> nn.Linear | None:
        return getattr(self._get_masked_lm_head(), "decoder", None)

    def set_output_embeddings(self, new_embeddings: nn.Linear) -> None:
        """Make `new_embeddings` the masked-LM decoder. `config.tie_word_embeddings` records whether it is tied."""
        head = self._get_masked_lm_head()
        if head is None:
            raise TypeError(f"{type(self).__name__} has no masked-LM head")
        head.decoder = new_embeddings
        head.bias = new_embeddings.bias
        self.config.tie_word_embeddings = new_embeddings.weight is self.get_input_embeddings().weight

    def _get_masked_lm_head(self) -> Any:
        return getattr(getattr(self, "cls", None), "predictions", None)

    def tie_weights(self) -> None:
        """Share the word embeddings with the masked-LM decoder, if `config.tie_word_embeddings` is true."""
        if head := self._get_masked_lm_head():
            head.decoder.bias = head.bias
            if self.config.tie_word_embeddings:
                head.decoder.weight = self.get_input_embeddings().weight

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        """Resize the vocabulary to `new_num_tokens`, rounded up to a multiple of `pad_to_multiple_of`.

        With `mean_resizing`, new embeddings start near the mean of the existing ones, so that predictions change
        little. Otherwise they are random, as in a new model. `new_num_tokens=None` selects the current size.
        """
        embeddings = self.get_input_embeddings()
        if new_num_tokens is None and pad_to_multiple_of is None:
            return embeddings
        row_count = embeddings.num_embeddings if new_num_tokens is None else new_num_tokens
        row_count += -row_count % (pad_to_multiple_of or 1)

        def resize_parameter(old: Tensor) -> nn.Parameter:
            mean = old.detach().mean(0).expand(max(row_count - len(old), 0), *old.shape[1:])
            noise = torch.randn_like(mean) * self.config.initializer_range
            new = mean + noise / 100 if mean_resizing else noise
            return nn.Parameter(torch.cat([old.detach()[:row_count], new]), old.requires_grad)

        embeddings.weight = resize_parameter(embeddings.weight)
        embeddings.num_embeddings = row_count
        if head := self._get_masked_lm_head():
            head.bias = resize_parameter(head.bias)
            head.decoder.weight = resize_parameter(head.decoder.weight)
            head.decoder.out_features = row_count
        self.set_input_embeddings(embeddings)
        return embeddings

    def prune_heads(self, heads_to_prune: Mapping[int, Iterable[int]]) -> None:
        """Remove the attention heads in `heads_to_prune`, which is {layer: [head, ...]}. Head indices do not change."""
        config = self.config
        pruned_heads = {
            layer: {*map(int, heads), *config.pruned_heads.get(layer, ())} for layer, heads in heads_to_prune.items()
        }
        config.check_heads(pruned_heads)
        for layer, heads in pruned_heads.items():
            _prune_attention(self.base_model.encoder.layer[layer].attention, heads)
            config.pruned_heads[layer] = sorted(heads)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: object = None, **_: object) -> None:
        """Recompute each layer's activations in the backward pass, to save memory. The keywords are ignored."""
        self.base_model.encoder.gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        self.base_model.encoder.gradient_checkpointing = False

    @property
    def is_gradient_checkpointing(self) -> bool:
        return self.base_model.encoder.gradient_checkpointing

    activation_checkpointing_enable = gradient_checkpointing_enable  # their names in the latest transformers
    activation_checkpointing_disable = gradient_checkpointing_disable
    is_activation_checkpointing = is_gradient_checkpointing


def _get_unsharded_class(module: nn.Module) -> type:
    """Return the class that `module` had before FSDP2's `fully_shard` replaced it with a subclass."""
    bases = type(module).__bases__
    return bases[-1] if bases[0].__name__ == "FSDPModule" else type(module)


def _prune_attention(attention: Any, pruned: set[int]) -> None:
    is_retained = torch.tensor([head not in pruned for head in attention.retained_heads], dtype=torch.bool)
    features = is_retained.repeat_interleave(attention.self.attention_head_size).nonzero()[:, 0]
    for projection in (attention.self.query, attention.self.key, attention.self.value):
        select_features(projection, outputs=features)
    select_features(attention.output.dense, inputs=features)
    attention.self.all_head_size = len(features)
    attention.retained_heads = [head for head in attention.retained_heads if head not in pruned]
