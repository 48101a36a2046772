"""The training loop, for any module. Every random choice follows from the seed and the step, so resuming is exact."""

import math
import time
from collections.abc import Callable, Set
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..data.batching import Batch, TokenizedTexts
from ..devices import release_freed_memory
from ..filesystem.files import JsonObject
from ..options import TrainingOptions
from ..reports.text_report import format_headline
from ..weights.model_directory import stage_directory_update
from .checkpointing import State
from .context import TrainingContext
from .distributed import is_communication_error
from .hyperparameters import count_steps
from .optimizer import compute_lr_factor
from .process_state import defer_signals, use_seed
from .run_logger import ThroughputMeter
from .step import LossFunction, TrainingStep

SECONDS_BETWEEN_STATES = 300
LOWER_IS_BETTER = ("loss", "rmse", "mae", "calibration_error")


@dataclass(frozen=True, kw_only=True)
class Objective:
    """What a task gives the trainer."""

    row_count: int
    create_batch: Callable[[np.ndarray, np.random.Generator], Batch]  # from row indices
    compute_loss: LossFunction
    evaluate: Callable[[], JsonObject] | None  # returns the dev metrics
    dev_row_count: int
    on_new_best: Callable[[], None] | None = None  # called if the latest evaluation is the best so far
    tokens: TokenizedTexts | None = None  # all that training will see, if they are known
    head_parameters: Set[Tensor] | None = None  # that learn at head_lr; by default, all outside the encoder
    is_splittable: bool = True  # whether a batch may take several passes
    is_replayable: bool = False  # whether a CUDA graph may replay the loss
    step_class: type[TrainingStep] = TrainingStep  # a subclass, for a loss that is not a sum over rows
    initial_metrics: JsonObject | None = None  # on dev; if given, the starting model competes with the checkpoints
    reports_throughput: bool = False  # whether progress includes tokens per second and the remaining time


@dataclass(frozen=True)
class TrainingResult:
    summary: JsonObject  # for metrics.json
    history: list[JsonObject]  # the entries of log.jsonl


@dataclass
class Progress:
    """The field names are keys of the saved state."""

    step: int = 0
    seconds: float = 0.0
    stopped_early: bool = False
    loss_sum: float = 0.0  # since the last log entry
    loss_steps: int = 0
    best_step: int = 0
    best_score: list[float] = field(default_factory=lambda: [-math.inf])


class Trainer:
    """`save_model` writes each new best model to a directory."""

    def __init__(
        self,
        context: TrainingContext,
        training_step: TrainingStep,
        objective: Objective,
        options: TrainingOptions,
        save_model: Callable[[Path], None],
    ) -> None:
        self.context = context
        self.training_step = training_step
        self.objective = objective
        self.options = options
        self.save_model = save_model
        self.steps_per_epoch, self.step_count = count_steps(objective.row_count, options)
        self.progress = Progress()
        self.best_weights: dict[str, Tensor] = {}
        self.base_state: State = {}
        self.get_row_order = lru_cache(1)(
            lambda epoch: np.random.default_rng([options.seed, epoch]).permutation(objective.row_count)
        )
        self.timer_start = time.monotonic()
        self.last_save_time = self.timer_start
        self.save_duration = 0.0
        self.throughput = ThroughputMeter()
        self.unread_results: list[Tensor] = []  # (loss, gradient norm) of the steps that the host has not read yet

    def train(self, base_state: State) -> TrainingResult:
        """Leaves the model with the weights that did best on dev.

        `base_state` is part of every saved state, and has the run's fingerprint as `identity`.
        """
        context = self.context
        self.base_state = base_state
        is_resumable = context.directory.working_directory is not None
        advice = "; to continue, repeat this with `resume=True`" if is_resumable else ""
        try:
            self._start()
            initial_metrics = self.objective.initial_metrics
            if initial_metrics and not self.best_weights:
                self._evaluate(lambda: initial_metrics)
            with defer_signals(is_resumable, context.distributed.world_size == 1) as signals:
                is_interrupted = self._run_steps(signals)
                if is_interrupted or signals:
                    self._save_state()
            if is_interrupted:  # the caller's handler took the signal, or another process received it
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"stopped at step {self.progress.step} of {self.step_count}{advice}") from None
        except RuntimeError as error:
            if context.distributed.world_size == 1 or not is_communication_error(error):
                raise
            message = f"lost the connection to another process at step {self.progress.step}{advice}"
            raise ConnectionError(message) from error
        finally:
            self.training_step.close()
        progress = self.progress
        if progress.best_step != progress.step:
            self.training_step.model.load_state_dict(self.best_weights)
            name = f"model of step {progress.best_step}" if progress.best_step else "starting model"
            context.logger.log_note(f"Keeping the {name}, which did best on dev.")
        summary = {
            "steps": progress.step,
            "best_step": progress.best_step,
            "seconds": round(self._update_elapsed_time(), 1),
            "device": str(context.device),
            "settings": asdict(self.options) | {"device": str(self.options.device)},
        }
        if self.objective.reports_throughput and self.throughput.step_count:
            summary["tokens_per_second"] = self.throughput.tokens_per_second
            context.logger.log_note(f"Trained at {summary['tokens_per_second']:,} tokens/s.")
        return TrainingResult(summary, context.logger.history)

    def _start(self) -> None:
        context = self.context
        state = context.directory.pop_resume_state()
        if not state:
            context.logger.history = []
            self._save_state()  # first, so that whatever a killed run leaves can be resumed
            context.logger.reset_history([])
            return
        context.directory.check_fingerprint(state["identity"], self.base_state["identity"])
        self.progress = Progress(**state["progress"])
        self.best_weights = state["best_weights"]
        if self.progress.step:
            self.training_step.model.load_state_dict(state["model"])
            self.training_step.optimizer.load_state_dict(state["optimizer"])
        context.logger.reset_history(state["history"])
        context.logger.print_progress(f"Resuming at step {self.progress.step} of {self.step_count}.")

    def _run_steps(self, signals: list[int]) -> bool:
        """Returns whether a signal ended the steps."""
        progress = self.progress
        with self.context.logger.create_progress_bar("step", self.step_count, progress.step) as bar:
            while progress.step < self.step_count and not progress.stopped_early:
                is_interrupted = self._run_step(bool(signals), bar)
                is_evaluation_step = progress.step % (self.options.eval_every or self.step_count) == 0
                if is_evaluation_step or progress.step == self.step_count:
                    self._evaluate(self.objective.evaluate)
                if is_interrupted:
                    return True
                unsaved_seconds = time.monotonic() - self.last_save_time
                is_cheap = is_evaluation_step and unsaved_seconds > 30 * self.save_duration
                if not self.unread_results and (unsaved_seconds > SECONDS_BETWEEN_STATES or is_cheap):
                    self._save_state()
        return False

    def _update_elapsed_time(self) -> float:
        now = time.monotonic()
        self.progress.seconds += now - self.timer_start
        self.timer_start = now
        return self.progress.seconds

    def _save_state(self) -> None:
        start_time = time.monotonic()
        self._update_elapsed_time()
        state = self.base_state | {
            "progress": asdict(self.progress),
            "history": self.context.logger.history,
            "best_weights": self.best_weights,
        }
        if self.progress.step:
            state["model"] = self.training_step.model.state_dict()
            state["optimizer"] = self.training_step.optimizer.state_dict()
        self.context.directory.save_state(state)
        self.last_save_time = time.monotonic()
        self.save_duration = self.last_save_time - start_time

    def _run_step(self, has_signal: bool, bar: tqdm) -> bool:
        """Returns whether any process was interrupted."""
        progress = self.progress
        options = self.options
        device = self.context.device
        distributed = self.context.distributed
        assert options.batch_size
        assert options.lr
        epoch, batch_index = divmod(progress.step, self.steps_per_epoch)
        rows_per_step = options.batch_size * options.accumulate
        row_indices = self.get_row_order(epoch)[batch_index * rows_per_step : (batch_index + 1) * rows_per_step]
        generator = np.random.default_rng([options.seed, epoch, batch_index + 1])
        batch = self.objective.create_batch(row_indices, generator)
        learning_rate = options.lr * compute_lr_factor(progress.step, self.step_count, options.warmup)
        with use_seed(int(generator.integers(2**62)) + distributed.rank, device):
            self.unread_results.append(torch.stack(self.training_step.step(batch, learning_rate)))
        if self.objective.reports_throughput:
            self.throughput.add_step(int(batch["attention_mask"].sum()))
        progress.step += 1
        progress.loss_steps += 1
        bar.update()

        log_interval = min(max(self.step_count // 100, 1), 100)
        is_log_step = progress.loss_steps >= log_interval or progress.step == self.step_count
        is_evaluation_step = progress.step % (options.eval_every or 1) == 0
        stops_now = has_signal and distributed.world_size == 1  # several processes stop when all of them read
        if not (is_log_step or is_evaluation_step or stops_now or device.type == "cpu"):
            return False  # reading the loss would make the host wait for the device

        results = torch.stack(self.unread_results)
        self.unread_results = []
        totals = torch.cat([results.sum(0), results.new_tensor([has_signal])])
        loss_sum, norm_sum, signal_count = distributed.all_reduce_sum(totals).tolist()
        if not math.isfinite(loss_sum + norm_sum):
            raise self._create_divergence_error("the loss or its gradient")
        progress.loss_sum += loss_sum
        if is_log_step:
            self._log_loss(learning_rate, float(results[-1, 1]), bar)
        return signal_count > 0

    def _log_loss(self, learning_rate: float, gradient_norm: float, bar: tqdm) -> None:
        progress = self.progress
        loss = progress.loss_sum / progress.loss_steps
        epoch = progress.step / self.steps_per_epoch
        self.context.logger.log_entry(
            step=progress.step, epoch=epoch, loss=loss, lr=learning_rate, grad_norm=gradient_norm
        )
        speed = f", {self.throughput.tokens_per_second:,} tokens/s" if self.objective.reports_throughput else ""
        bar.set_postfix_str(f"loss {loss:.4f}{speed}", refresh=False)
        progress.loss_sum = 0.0
        progress.loss_steps = 0
        if self.context.device.type == "mps":
            release_freed_memory(self.context.device)

    def _create_divergence_error(self, quantity: str) -> FloatingPointError:
        progress = self.progress
        directory = self.context.directory.working_directory
        message = f"{quantity} is not finite at step {progress.step}. "
        if directory and progress.best_step:
            message += f"The best model, of step {progress.best_step}, is in {directory}. "
        return FloatingPointError(f"{message}Try a learning rate (`lr`) below {self.options.lr:g}")

    def _evaluate(self, evaluate: Callable[[], JsonObject] | None) -> None:
        progress = self.progress
        with self.training_step.use_complete_model() as model:
            if evaluate:
                score = self._compute_dev_score(evaluate)
            else:
                score = [float(progress.step)]  # the latest model is the best
                if self.objective.reports_throughput:
                    self._print_progress()
            if score > progress.best_score:
                progress.best_score = score
                progress.best_step = progress.step
                if self.objective.on_new_best:
                    self.objective.on_new_best()
                self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
                if directory := self.context.directory.writable_directory:
                    with stage_directory_update(directory) as staging_directory:
                        self.save_model(staging_directory)
        steps_since_best = progress.step - progress.best_step
        if progress.step < self.step_count and steps_since_best >= (self.options.patience or math.inf):
            progress.stopped_early = True
            self.context.logger.log_note(f"Stopping early: no better dev result in {steps_since_best} steps.")

    def _compute_dev_score(self, evaluate: Callable[[], JsonObject]) -> list[float]:
        """Logs the dev metrics. Returns the selection metric and then the loss, both signed so that more is better."""
        try:
            report = self.context.distributed.broadcast_from_rank_zero(evaluate())
        except FloatingPointError:
            raise self._create_divergence_error("the output on dev") from None
        metrics = {name: value for name, value in report.items() if isinstance(value, float)}
        if non_finite := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise self._create_divergence_error(f"the dev {non_finite[0]}")
        name = str(self.options.metric)
        loss = metrics.get("smoothed_loss", metrics.get("loss", 0.0))
        score = [-metrics[name] if name in LOWER_IS_BETTER else metrics[name], -loss]

        step = self.progress.step
        if self.objective.initial_metrics:
            score.append(step)  # a dev split that the starting model already solves must not discard the training
        seconds = round(self._update_elapsed_time(), 1)
        self.context.logger.log_entry(step=step, epoch=step / self.steps_per_epoch, dev=metrics, seconds=seconds)
        mark = " *" if score > self.progress.best_score else ""
        self._print_progress(f": dev {format_headline(metrics)}{mark}")
        return score

    def _print_progress(self, suffix: str = "") -> None:
        step = self.progress.step
        message = f"step {step}/{self.step_count}, epoch {step / self.steps_per_epoch:.1f}"
        if self.objective.reports_throughput:
            remaining_time = tqdm.format_interval(self.throughput.estimate_seconds(self.step_count - step))
            message += f", {self.throughput.tokens_per_second:,} tokens/s, {remaining_time} remaining"
        self.context.logger.print_progress(message + suffix)
