"""A replacement for the child process of `minibert check`: a reduced suite on a fake CUDA device with Triton."""

from minibert.diagnostics import model_checks, suite, task_cases, timing
from tests.support.fake_device import use_fake_device

task_cases.SMALL_CONFIG |= {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 1,
    "intermediate_size": 32,
}
task_cases.TASK_CASES = {}
suite.LENGTHS = {"short rows": [3, 2]}
model_checks.measure_training_error_rate = lambda *_: 0
timing.measure_durations = lambda *_: {"one text": 0.001}
with use_fake_device("cuda", has_triton=True):
    suite.main()
