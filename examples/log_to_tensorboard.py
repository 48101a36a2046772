"""Write learning curves to TensorBoard with a callback. Requires `pip install tensorboard`."""

import argparse
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from minibert import Classifier, read_examples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--train", default=Path(__file__).with_name("sample.tsv"))
parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
parser.add_argument("--logdir", default="runs/tensorboard")
arguments = parser.parse_args()


def write_scalars(entry: dict[str, Any]) -> None:
    """Write the metrics of one log `entry`, which describes a dev evaluation or a training step."""
    if "dev" in entry:
        for name, value in entry["dev"].items():
            writer.add_scalar(f"dev/{name}", value, entry["step"])
    else:
        for name in ("loss", "lr", "grad_norm"):
            writer.add_scalar(f"train/{name}", entry[name], entry["step"])


with SummaryWriter(arguments.logdir) as writer:
    Classifier.fit(read_examples(arguments.train), model=arguments.model, callbacks=[write_scalars])
print(f"Next: tensorboard --logdir {arguments.logdir}")
