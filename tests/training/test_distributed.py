"""Data-parallel training under torchrun."""

import pytest
import torch

from tests.support.helpers import ROOT, TOY, assert_close, generate_reviews, load_weights, run_cli, write_reviews
from tests.support.search import write_encoder
from tests.support.training import read_log, run_two_processes

pytestmark = pytest.mark.slow

PROCESS_GROUP_SCRIPT = """
import sys

import torch
import torch.distributed as dist

from minibert import BertModel, Classifier, read_examples
from tests.support.search import TRIPLES, fit_embedder

class ModuleWithUnusedPooler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = BertModel.from_pretrained(sys.argv[1])
        self.out = torch.nn.Linear(32, 2)

    def forward(self, input_ids, attention_mask):
        return self.out(self.bert(input_ids, attention_mask)[0][:, 0])

def train_and_predict(model=sys.argv[1], **options):
    classifier = Classifier.fit(read_examples(sys.argv[2]), model=model, max_steps=3, dropout=0, quiet=True, **options)
    return torch.tensor(classifier.decision_function("good"))

def train_embedder(distributed):
    # The texts divide unevenly between the processes, each takes two passes, and each epoch ends with a single row.
    options = {"lr": 1e-3, "max_steps": 4, "batch_size": 5, "accumulate": 2, "dev_share": 0, "distributed": distributed}
    return fit_embedder([*TRIPLES[:10], TRIPLES[10][:2]], model=sys.argv[3], **options).model.state_dict()

expected = train_and_predict()
train_and_predict(ModuleWithUnusedPooler())
assert not dist.is_initialized()
dist.init_process_group("gloo")
try:
    train_and_predict()
    sys.exit("fit used an existing process group without distributed=True")
except ValueError as error:
    assert "distributed=False" in str(error)
if dist.get_rank() == 0:
    torch.testing.assert_close(train_and_predict(distributed=False), expected)
torch.testing.assert_close(train_and_predict(distributed=True), expected)
torch.testing.assert_close(train_embedder(True), train_embedder(False), atol=1e-5, rtol=0)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("command", ["train", "pretrain"])
def test_two_processes_match_one_process(tmp_path, capsys, command, free_port):
    """Micro-batches of 5 rows divide unevenly between the processes, and each epoch ends with a single row."""
    arguments = [command, "--model", TOY, "--lr", "1e-3", "--device", "cpu", "--quiet"]
    arguments += ["--dropout", 0, "--epochs", 2, "--batch-size", 5, "--accumulate", 2, "--dev-share", 0]
    if command == "pretrain":
        (tmp_path / "text.txt").write_text("\n\n".join(generate_reviews(41)[0]))
        arguments += ["--train", tmp_path / "text.txt", "--next-sentence"]
    else:
        arguments += ["--train", write_reviews(tmp_path / "train.tsv", 41), "--class-weights", "1,3"]
    run_two_processes(free_port, "-m", "minibert", *arguments, "--out", tmp_path / "two")
    assert run_cli(capsys, *arguments, "--out", tmp_path / "one")[0] == 0
    expected_losses = [entry["loss"] for entry in read_log(tmp_path / "one")]
    assert_close([entry["loss"] for entry in read_log(tmp_path / "two")], expected_losses)
    torch.testing.assert_close(load_weights(tmp_path / "two"), load_weights(tmp_path / "one"), atol=1e-5, rtol=0)


def test_fit_destroys_its_process_group_and_joins_existing_group_only_on_request(tmp_path, free_port):
    script = tmp_path / "script.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{PROCESS_GROUP_SCRIPT}")
    encoder = write_encoder(tmp_path / "encoder")
    run_two_processes(free_port, script, TOY, write_reviews(tmp_path / "train.tsv", 40), encoder)
