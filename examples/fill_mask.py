"""Predict the token for each [MASK]: python examples/fill_mask.py ["Your [MASK] here."] [--model NAME]"""

import argparse

from minibert import MaskFiller

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", default="The capital of [MASK] is Paris, and it lies on a [MASK].")
parser.add_argument("--model", default="google-bert/bert-base-uncased")
arguments = parser.parse_args()

print(arguments.text)
predictor = MaskFiller.load(arguments.model)
for index, candidates in enumerate(predictor.fill(arguments.text)):
    print(f"mask {index + 1}:", ", ".join(f"{candidate.token} {candidate.score:.2f}" for candidate in candidates))
