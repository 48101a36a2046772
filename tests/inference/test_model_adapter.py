"""How a predictor maps its inputs to the parameters of a custom `forward`."""

import pytest

from minibert import Classifier
from tests.support.helpers import assert_close
from tests.support.training import TEXTS, MeanPoolingClassifier


class OptionalMask(MeanPoolingClassifier):
    def forward(self, input_ids, mask=None):
        return super().forward(input_ids, mask)


class MaskAfterTokenTypes(MeanPoolingClassifier):
    def forward(self, ids, token_type_ids, attention_mask):
        return super().forward(ids, attention_mask)


class UnknownPositionalNames(MeanPoolingClassifier):
    def forward(self, x, y):
        return super().forward(x, y)


class KeywordOnlyMask(MeanPoolingClassifier):
    def forward(self, x, scale=2, *, pad_mask):
        return super().forward(x, pad_mask)


@pytest.mark.parametrize("module_class", [OptionalMask, MaskAfterTokenTypes, UnknownPositionalNames, KeywordOnlyMask])
def test_forward_receives_attention_mask(module_class, tokenizer):
    model = module_class(3)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    actual = Classifier(model, tokenizer, "cpu").decision_function(TEXTS)
    assert_close(actual, MeanPoolingClassifier.forward(model, inputs.input_ids, inputs.attention_mask))


def test_unrelated_optional_parameters_keep_defaults(tokenizer):
    class ExtraOptions(MeanPoolingClassifier):
        def forward(self, input_ids, attention_mask, pooling_type="mean", segments=3):
            assert pooling_type == "mean"
            assert segments == 3
            return super().forward(input_ids, attention_mask)

    assert Classifier(ExtraOptions(3), tokenizer, "cpu").decision_function(TEXTS).shape == (len(TEXTS), 3)


def test_predict_raises_for_optional_mask_with_unknown_name(tokenizer):
    class UnknownMaskName(MeanPoolingClassifier):
        def forward(self, input_ids, key_padding_mask=None):
            return super().forward(input_ids, key_padding_mask)

    with pytest.raises(TypeError, match=r"key_padding_mask.*attention_mask"):
        Classifier(UnknownMaskName(3), tokenizer, "cpu").predict(TEXTS)
