"""Knowledge distillation: the fastest student that scores nearly as well as a trained classifier."""

import copy
import logging
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self, Unpack

import torch
from torch import Tensor, nn

from ...data.batching import InputSequences, TokenizedTexts
from ...data.examples import Examples, read_table_inputs
from ...data.labels import MULTI_LABEL, REGRESSION
from ...data.splits import EvaluationData, convert_to_splits
from ...data.tables.reader import is_table
from ...devices import select_training_precision
from ...filesystem.files import JsonObject
from ...inference.metadata import ClassifierMetadata
from ...inference.predictor import MAX_CHUNK_LOGITS, Inputs
from ...options import BaselineOptions, DistillOptions, FileOptions, select_options
from ...training.checkpointing import Fingerprint, State, compute_run_fingerprint
from ...training.context import TrainingContext, open_training_context
from ...training.dev_split import check_dev_share
from ...training.hyperparameters import get_distillation_defaults
from ...training.keywords import DistillKeywords
from ...training.model_setup import ModelSetup, compute_checksum, get_saved_tensors
from ...training.pipeline import create_predictor, finish_run, freeze_modules, train_model
from ...training.process_state import use_seed
from ...training.run_logger import Callback
from ...training.trainer import LOWER_IS_BETTER, SECONDS_BETWEEN_STATES, TrainingResult
from ...weights.families import get_max_tokens
from ...weights.model_directory import METRICS_FILE
from ...weights.source import CheckpointSource, PathLike
from ..classification.calibration import calibrate
from ..classification.classifier import Classifier
from ..classification.data_summary import describe_data
from ..classification.evaluation import compute_final_scores, encode_splits, evaluate_split, select_metric
from ..classification.finetuning import add_dev_split, remove_seen_rows, remove_unlabelled_rows
from ..classification.output_transform import fold_output_transform
from . import evaluation, hidden_states, losses, planning, students, transfer_set

log = logging.getLogger("minibert")

MAX_BLOCK_ROWS = 2048  # that the teacher labels between two chances to save the state


def distill(
    teacher: PathLike | CheckpointSource | Classifier,
    texts: Examples | Inputs,
    labels: Iterable[object] | None = None,
    *,
    unlabelled: Inputs | None = None,
    dev: EvaluationData | None = None,
    test: EvaluationData | None = None,
    out: PathLike | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Unpack[DistillKeywords],
) -> Classifier:
    """Trains students of increasing size, and returns the first that is within `max_drop` points of the teacher on dev.

    If none is, it returns the best. Data and settings are those of `Classifier.fit`, and `unlabelled` is what `predict`
    takes. The student's `metrics["training"]["distillation"]` compares all the models.
    """
    file_options = select_options(FileOptions, settings)
    with open_training_context(out, settings, callbacks, [DistillOptions, BaselineOptions, FileOptions]) as context:
        options = select_options(DistillOptions, settings)
        baseline_options = select_options(BaselineOptions, settings)
        teacher, teacher_setup = _load_teacher(context, teacher)
        candidates = students.list_candidates(teacher, options, baseline_options)
        request = teacher.column_request
        splits = convert_to_splits(texts, labels, dev, test, file_options, request._replace(labels=True))
        if unlabelled is None:
            unlabelled = ()
        elif is_table(unlabelled):
            unlabelled, _ = read_table_inputs(unlabelled, file_options, request)
        splits = _prepare_splits(context, teacher, splits)
        search = _StudentSearch(
            context, options, baseline_options, teacher, teacher_setup, candidates, splits, unlabelled
        )
        return search.run()


def _load_teacher(
    context: TrainingContext, teacher: PathLike | CheckpointSource | Classifier
) -> tuple[Classifier, ModelSetup[nn.Module]]:
    if context.options.freeze_layers is not None:
        raise ValueError("`freeze_layers` does not apply to a student")
    if isinstance(teacher, Classifier):
        if context.checkpoint_options:
            raise ValueError(f"`{min(context.checkpoint_options)}` does not apply to a teacher that is already loaded")
        setup = ModelSetup(teacher._backend.model, teacher.tokenizer, name_prefix="a classifier")
    else:
        source = context.open_source(teacher)
        output_directory = context.directory.output_directory
        if output_directory and source.directory and source.directory.resolve() == output_directory.resolve():
            raise ValueError("`out` is the teacher's own directory: choose another")
        teacher = Classifier.load(source, context.device, **context.config_overrides)
        teacher.metrics = source.read_json(METRICS_FILE)
        setup = ModelSetup(teacher._backend.model, teacher.tokenizer, source.name)
    return teacher, replace(setup, checksum=compute_checksum(context, get_saved_tensors(setup.model).values()))


def _prepare_splits(context: TrainingContext, teacher: Classifier, splits: dict[str, Examples]) -> dict[str, Examples]:
    """Without dev data, holds out the rows that the teacher's own run held out, since it has not learned those."""
    options = context.options
    check_dev_share("dev" in splits, options)
    labelled = remove_unlabelled_rows(splits, teacher.labels)
    if "train" not in labelled:
        raise ValueError(f"{splits['train'].name} has no labels")
    splits = remove_seen_rows(context, labelled)
    if "dev" in splits:
        return splits
    teacher_options = teacher.metrics.get("training", {}).get("settings", {})
    if "dev_share" not in context.explicit_options and teacher_options.get("dev_share"):
        options = replace(options, seed=teacher_options["seed"], dev_share=teacher_options["dev_share"])
    splits = add_dev_split(splits, teacher.labels, options, groups_duplicates=not context.legacy_rules)
    if context.legacy_rules:
        return splits
    if "dev" not in splits or not context.distributed.broadcast_from_rank_zero(_is_teacher_dev(teacher, splits["dev"])):
        raise ValueError(
            "the teacher may have trained on these rows, so they cannot evaluate a student: "
            "pass labelled rows that the teacher has not seen as `dev`"
        )
    return splits


def _is_teacher_dev(teacher: Classifier, dev: Examples) -> bool:
    """Returns whether the teacher reproduces its recorded dev loss on these rows."""
    recorded = teacher.metrics.get("dev", {"rows": 0})
    if recorded["rows"] != len(dev):
        return False
    return math.isclose(recorded["loss"], teacher.snapshot("fp32").evaluate(dev)["loss"], rel_tol=1e-3)


# The keys in training_state.pt of the fields of SearchState whose names differ from them.
_STORED_KEYS = {
    "fingerprint": "identity",
    "evaluations": "standings",
    "teacher_predictions": "answers",
    "teacher_states": "hints",
}


@dataclass
class SearchState:
    """It is saved with each training state, so a resumed run repeats no finished work."""

    fingerprint: Fingerprint
    seconds: float = 0.0
    evaluations: list[JsonObject] = field(default_factory=list)  # of the teacher and each finished student
    teacher_predictions: list[object] | None = None  # on dev
    logits: list[transfer_set.CompressedLogits] = field(default_factory=list)  # the teacher's, for each block of rows
    projections: hidden_states.Projections | None = None
    teacher_states: list[hidden_states.States] | None = None  # projected hidden states, for the first blocks
    best: State = field(default_factory=dict)  # the best student's index, weights, metadata, summary and history

    @classmethod
    def from_dict(cls, stored: State) -> Self:
        field_names = {key: name for name, key in _STORED_KEYS.items()}
        return cls(**{field_names.get(key, key): value for key, value in stored.items()})

    def to_dict(self) -> State:
        return {_STORED_KEYS.get(name, name): value for name, value in vars(self).items()}


class _StudentSearch:
    def __init__(
        self,
        context: TrainingContext,
        options: DistillOptions,
        baseline_options: BaselineOptions,
        teacher: Classifier,
        teacher_setup: ModelSetup[nn.Module],
        candidates: list[students.Candidate],
        splits: dict[str, Examples],
        unlabelled: Iterable[object],
    ) -> None:
        self.context = context
        self.options = options
        self.baseline_options = baseline_options
        self.teacher = teacher
        self.teacher_setup = teacher_setup
        self.candidates = candidates
        max_length = context.options.max_length or teacher.max_length
        if max_length > get_max_tokens(teacher.config):
            raise ValueError(f"`max_length` is over the teacher's limit of {get_max_tokens(teacher.config)}")
        self.splits = encode_splits(splits, teacher.labels)
        self.metric = select_metric(context, teacher.labels, self.splits["train"].targets)
        if self.metric in LOWER_IS_BETTER:
            raise ValueError(f"`max_drop` is in points of a score, so `metric` cannot be {self.metric!r}")
        self.training_options = replace(context.options, max_length=max_length, metric=self.metric)
        describe_data(context.logger, splits, teacher.labels, fits_head_first=False)
        self.sequences = transfer_set.build_transfer_set(
            context, teacher, splits, unlabelled, max_length, options.copies
        )
        self.state = self._load_state()

    def _load_state(self) -> SearchState:
        directory = self.context.directory
        dev = self.splits["dev"]
        token_data = self.sequences.ids, self.sequences.segment_lengths
        data = *token_data, self.splits["train"].targets, list(dev.examples.keys()), dev.targets
        options = asdict(self.options) | asdict(self.baseline_options)
        options["starting checkpoint"] = self.teacher_setup.checksum
        del options["max_drop"]  # it changes no student
        fingerprint = compute_run_fingerprint(self.training_options, data, options)
        if not directory.is_resumed:
            return SearchState(fingerprint)
        if "distillation" not in directory.resume_state:
            raise ValueError(f"cannot resume the run in {directory.working_directory}: it is not a distillation run")
        state = SearchState.from_dict(directory.resume_state["distillation"])
        directory.check_fingerprint(state.fingerprint, fingerprint)
        if "progress" not in directory.resume_state:  # no student was in training
            directory.pop_resume_state()
        return state

    def _save_state(self, start_time: float) -> float:
        """Adds the time since `start_time` to the state, and returns the current time."""
        now = time.monotonic()
        self.state.seconds += now - start_time
        self.context.directory.save_state({"identity": self.state.fingerprint, "distillation": self.state.to_dict()})
        return now

    def run(self) -> Classifier:
        state = self.state
        try:
            self._evaluate_teacher()
            self._print_time_estimate()
            self._label_sequences()
            for candidate in self._list_remaining_candidates():
                if state.best and self._compute_drop() <= self.options.max_drop:
                    break
                if self._should_skip(candidate):
                    reason = "by the scores of the narrower students, it would not be within the limit"
                    self.context.logger.log_note(f"Skipping {candidate.name}: {reason}.")
                else:
                    self._train_student(candidate)
        except KeyboardInterrupt as interrupt:
            is_resumable = self.context.directory.working_directory
            advice = "stopped; to continue, repeat this with `resume=True`" if is_resumable else ""
            raise KeyboardInterrupt(str(interrupt) or advice) from None
        return self._finish(self.candidates[state.best["number"]])

    def _get_interrupted_student(self) -> str | None:
        return self.context.directory.resume_state.get("identity", {}).get("student")

    def _list_remaining_candidates(self) -> list[students.Candidate]:
        """A resumed run continues its interrupted student, even if another `max_drop` would have selected another."""
        names = ["teacher", *(candidate.name for candidate in self.candidates)]
        if interrupted_name := self._get_interrupted_student():
            return self.candidates[names.index(interrupted_name) - 1 :]
        return self.candidates[names.index(self.state.evaluations[-1]["model"]) :]

    def _should_skip(self, candidate: students.Candidate) -> bool:
        if self.options.shapes or candidate.name == self._get_interrupted_student():
            return False
        return planning.should_skip_candidate(candidate, self.candidates, self._compute_drops(), self.options.max_drop)

    def _compute_drops(self) -> dict[str, float]:
        """Of each finished student, in points."""
        teacher_result, *results = self.state.evaluations
        return {result["model"]: round(100 * (teacher_result["score"] - result["score"]), 9) for result in results}

    def _compute_drop(self) -> float:
        """Of the best student so far."""
        return min(self._compute_drops().values())

    def _print_time_estimate(self) -> None:
        """Only for a new run in one CPU process, which is where the teacher's speed is measured."""
        context = self.context
        if context.device.type != "cpu" or context.distributed.world_size > 1 or context.directory.is_resumed:
            return
        lengths = self.sequences.lengths
        original_length = lengths[: len(self.splits["train"].examples)].mean()
        teacher_seconds = lengths.sum() / original_length / self.state.evaluations[0]["rows_per_second"]
        seconds_by_stage = {"labelling": teacher_seconds}
        for candidate in self.candidates if self.options.arch == "bert" else ():
            seconds_by_stage[candidate.name] = planning.estimate_training_seconds(
                candidate, self.teacher, lengths, self.training_options, teacher_seconds
            )
        stages = ", ".join(f"{name} {math.ceil(seconds / 60):,}" for name, seconds in seconds_by_stage.items())
        context.logger.print_progress(f"Estimated minutes: {stages}. The first student within the limit ends the run.")

    def _evaluate_teacher(self) -> None:
        if self.state.evaluations:
            return
        start_time = time.monotonic()
        self.context.logger.print_progress("Scoring the teacher.")
        evaluated = evaluation.evaluate_model("teacher", self.teacher, self.splits["dev"], self.metric)
        result, self.state.teacher_predictions = self.context.distributed.broadcast_from_rank_zero(evaluated)
        if result["score"] <= 0:
            raise ValueError(f"the teacher's dev score is {result['score']:.2g}: was it trained on these labels?")
        self.state.evaluations.append(result)
        self._save_state(start_time)

    def _label_sequences(self) -> None:
        context = self.context
        sequences = self.sequences
        start_time = time.monotonic()
        labelled_count = sum(len(block["values"]) for block in self.state.logits)
        if labelled_count == len(sequences):
            return
        original_sequences = sequences.take(slice(0, len(self.splits["train"].examples)))
        precision = select_training_precision(context.options.precision, context.device)
        labeller = evaluation.select_labeller(self.teacher, original_sequences, context.options.precision, precision)
        context.logger.log_note(f"The teacher labels {len(sequences):,} rows in {labeller.precision}.")
        uses_hidden_states = self.options.arch == "bert" and hidden_states.supports_hidden_state_distillation(labeller)
        if uses_hidden_states and not labelled_count:
            with use_seed(context.options.seed):
                projections = hidden_states.compute_projections(labeller, sequences)
            self.state.projections = context.distributed.broadcast_from_rank_zero(projections)
            self.state.teacher_states = []
        block_size = min(MAX_BLOCK_ROWS, MAX_CHUNK_LOGITS // len(self.teacher.labels.classes))
        try:
            with context.logger.create_progress_bar(" rows", len(sequences), labelled_count) as bar:
                for start in range(labelled_count, len(sequences), block_size):
                    block = sequences.take(slice(start, start + block_size))
                    self._label_block(labeller, block, sequences.lengths[:start].sum() < hidden_states.MAX_TOKENS)
                    bar.update(len(block))
                    if time.monotonic() - start_time > SECONDS_BETWEEN_STATES:
                        start_time = self._save_state(start_time)
        finally:
            self._save_state(start_time)

    def _label_block(self, labeller: Classifier, block: InputSequences, stores_states: bool) -> None:
        state = self.state
        if stores_states and state.teacher_states is not None:
            logits, states = hidden_states.compute_teacher_outputs(labeller, block, state.projections)
            # There is one more entry if Ctrl-C came between this line and the last one of this method.
            state.teacher_states = [*state.teacher_states[: len(state.logits)], states]
        else:
            logits = torch.from_numpy(labeller.compute_sequence_logits(block))
        state.logits.append(transfer_set.compress_logits(logits))

    def _create_student(
        self, candidate: students.Candidate, weights: dict[str, Tensor] | None = None
    ) -> tuple[ModelSetup[nn.Module], Classifier]:
        teacher = self.teacher
        model = students.create_student(
            candidate, teacher, self.sequences, self.training_options, self.baseline_options, weights
        )
        if self.baseline_options.freeze_embeddings:
            freeze_modules(self.context, model.get_input_embeddings())
        setup = replace(self.teacher_setup, model=model, tokenizer=copy.deepcopy(teacher.tokenizer))
        metadata = ClassifierMetadata(
            task=teacher.labels.task,
            classes=teacher.labels.classes,
            indexed=teacher.labels.indexed,
            pairs=bool(self.sequences.separators),
            columns=self.splits["train"].examples.columns,
            max_length=self.training_options.max_length,
            long_texts=teacher.long_texts,
        )
        student = create_predictor(self.context, Classifier, setup, metadata)
        student.sentence_settings = teacher.sentence_settings
        student.auxiliary_files = teacher.auxiliary_files
        return setup, student

    def _train_student(self, candidate: students.Candidate) -> None:
        context = self.context
        state = self.state
        sequences = self.sequences
        start_time = time.monotonic() - context.directory.resume_state.get("progress", {}).get("seconds", 0)
        context.logger.log_note(f"Student: {candidate.name}.")
        setup, student = self._create_student(candidate)
        wrapper = None
        if state.teacher_states is not None:
            teacher_states = transfer_set.concatenate_blocks(state.teacher_states)
            wrapper = hidden_states.StudentWithProjections(setup.model, sequences, teacher_states)
        objective = losses.create_objective(student, wrapper, sequences, state.logits, self.splits)
        result = train_model(
            context,
            replace(setup, model=wrapper or setup.model),
            student,
            replace(objective, tokens=TokenizedTexts(sequences.ids, sequences.segment_lengths, sequences.separators)),
            self.training_options,
            get_distillation_defaults(student.config, sequences.lengths, self.training_options),
            fingerprint_options={"student": candidate.name},
            extra_state={"distillation": state.to_dict()},
        )
        self._record_student(candidate, student, result)
        self._save_state(start_time)

    def _record_student(self, candidate: students.Candidate, student: Classifier, training: TrainingResult) -> None:
        state = self.state
        fold_output_transform(student)
        dev = self.splits["dev"].cache_logits(student)
        if student.labels.task != REGRESSION:
            dev = calibrate(student, dev)
        if student.labels.task == MULTI_LABEL:
            evaluate_split(student, dev, tunes_thresholds=True)
        result, _ = evaluation.evaluate_model(candidate.name, student, dev, self.metric, state.teacher_predictions)
        result = self.context.distributed.broadcast_from_rank_zero(result)  # all ranks must make the same choice
        teacher_result, *student_results = state.evaluations
        scores = f"{100 * result['score']:.2f}, and the teacher {100 * teacher_result['score']:.2f}"
        self.context.logger.log_note(f"It scores {scores}.")
        if all(result["score"] > other["score"] for other in student_results):
            state.best = {
                "number": self.candidates.index(candidate),
                "weights": {name: tensor.cpu() for name, tensor in student._backend.model.state_dict().items()},
                "facts": student.metadata.to_dict(),
                "summary": training.summary,
                "history": training.history,
            }
        state.evaluations.append(result)

    def _finish(self, candidate: students.Candidate) -> Classifier:
        best = self.state.best
        setup, student = self._create_student(candidate, best["weights"])
        student.set_metadata(ClassifierMetadata.from_dict(best["facts"]))
        drop = self._compute_drop()
        max_drop = self.options.max_drop
        if drop > max_drop:
            message = "No student is within the limit, a drop of %g. The best, %s, is %.2f points below the teacher."
            log.warning(message, max_drop, candidate.name, drop)
        comparison = {
            "metric": self.metric,
            "models": self.state.evaluations,
            "chosen": candidate.name,
            "drop": drop,
            "is_within_max_drop": drop <= max_drop,
        }
        summary = best["summary"] | {"seconds": round(self.state.seconds, 1), "distillation": comparison}
        scores, error_rows = compute_final_scores(self.context, student, self.splits)
        finish_run(self.context, setup, student, TrainingResult(summary, best["history"]), scores, error_rows)
        return student
