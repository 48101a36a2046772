"""The output classes of the models."""

from collections import OrderedDict
from typing import Any

from torch import Tensor

from .acceleration.torch_internals import register_dict_class


class ModelOutput(OrderedDict[str, Any]):
    """Named outputs, accessed as in transformers: `output.logits`, `output["logits"]` or `output[0]`.

    An optional output that was not computed is None as an attribute, and has no key or index.
    """

    loss: Tensor | None
    hidden_states: tuple[Tensor, ...] | None  # the output of the embeddings, then of each layer
    attentions: tuple[Tensor, ...] | None  # [batch, heads, seq, seq] for each layer

    def __init_subclass__(cls) -> None:
        register_dict_class(cls)

    @classmethod
    def from_values(cls, return_dict: bool = True, **values: object) -> Any:
        """Build an output from the `values` that are not None. Return it as a tuple if `return_dict` is false."""
        output = cls([(name, value) for name, value in values.items() if value is not None])
        return output if return_dict else output.to_tuple()

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name in ("loss", "pooler_output", "hidden_states", "attentions"):
            return None
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}. Its outputs are: {', '.join(self)}")

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        """Return the computed outputs in order, with the loss first if there is one."""
        return tuple(self.values())


register_dict_class(ModelOutput)


class EncoderOutput(ModelOutput):
    """The output of `BertModel`: token vectors [batch, seq, hidden], and the pooled [CLS] vector [batch, hidden]."""

    last_hidden_state: Tensor
    pooler_output: Tensor  # None for a model without a pooler


class LogitsOutput(ModelOutput):
    """The output of a head that computes one tensor of logits."""

    logits: Tensor


class PreTrainingOutput(ModelOutput):
    """The masked-LM logits [batch, seq, vocabulary], and the next-sentence logits [batch, 2]."""

    prediction_logits: Tensor
    seq_relationship_logits: Tensor


class SpanOutput(ModelOutput):
    """The logits [batch, seq] for the first and the last token of an answer."""

    start_logits: Tensor
    end_logits: Tensor
