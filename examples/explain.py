"""Attribute a prediction to its tokens with Captum's integrated gradients. Requires `pip install captum`."""

import argparse
from pathlib import Path

from captum.attr import LayerIntegratedGradients

from minibert import Classifier, read_examples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", default="The keeper saved two penalties in the shoot-out.")
parser.add_argument("--classifier", help="a trained classifier (default: one is trained on sample.tsv)")
parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="the checkpoint for that training")
arguments = parser.parse_args()

if arguments.classifier:
    classifier = Classifier.load(arguments.classifier)
else:
    classifier = Classifier.fit(read_examples(Path(__file__).with_name("sample.tsv")), model=arguments.model)
prediction = classifier.predict(arguments.text)
model = classifier.model
tokenizer = classifier.tokenizer
inputs = tokenizer(arguments.text, truncation=True, return_tensors="pt").to(classifier.device)

# The baseline input has the same length, with [PAD] for every token except [CLS] and [SEP].
baseline = inputs.input_ids.clone()
baseline[:, 1:-1] = tokenizer.pad_token_id
explainer = LayerIntegratedGradients(lambda ids: model(ids).logits.softmax(-1), model.bert.embeddings.word_embeddings)
target = classifier.labels.classes.index(prediction.label)
attributions = explainer.attribute(inputs.input_ids, baseline, target=target, internal_batch_size=16)[0].sum(-1)

print(f"{prediction.label}, with a score of {prediction.score:.2f}. What each token adds to that score:")
for token, attribution in zip(inputs.tokens()[1:-1], attributions[1:-1].tolist(), strict=True):
    print(f"{attribution:+.3f}  {token}")
