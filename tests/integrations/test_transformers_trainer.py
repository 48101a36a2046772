"""transformers' Trainer, accelerate and PEFT, with only the model's and the tokenizer's imports changed."""

import pickle
from types import SimpleNamespace

import pytest
import torch

import minibert
from tests.support.helpers import TOY, assert_close, generate_reviews, load_reference

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

TEXTS, LABELS = generate_reviews(80)
INPUTS = load_reference("inputs")
SEQUENCE_CLASSIFIER = "BertForSequenceClassification"
TOKEN_CLASSIFIER = "BertForTokenClassification"
MASKED_LM = "BertForMaskedLM"
CLASS_NAMES = [SEQUENCE_CLASSIFIER, TOKEN_CLASSIFIER, MASKED_LM]


def create_trainer(library, class_name, output_directory, **arguments):
    tokenizer = library.BertTokenizer.from_pretrained(TOY)
    model = getattr(library, class_name).from_pretrained(TOY, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    rows = [dict(tokenizer(text)) | {"source": "a column that the model does not take"} for text in TEXTS]
    if class_name == SEQUENCE_CLASSIFIER:
        collator = None
        for row, label in zip(rows, LABELS, strict=True):
            row["label"] = int(label == "pos")
    elif class_name == TOKEN_CLASSIFIER:
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
        for row in rows:
            row["labels"] = [-100, *(token_id % 3 for token_id in row["input_ids"][1:-1]), -100]
    else:
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4, seed=1)
    defaults = {"max_steps": 10, "learning_rate": 1e-3, "logging_steps": 1, "use_cpu": True, "disable_tqdm": True}
    training_arguments = transformers.TrainingArguments(output_directory, **defaults | arguments)
    return transformers.Trainer(model, training_arguments, collator, rows, rows, processing_class=tokenizer)


def train_and_get_losses(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("class_name", CLASS_NAMES)
def test_trainer_gives_same_losses_and_interchangeable_checkpoints(class_name, tmp_path):
    trainer = create_trainer(minibert, class_name, tmp_path / "minibert")
    reference_trainer = create_trainer(transformers, class_name, tmp_path / "transformers")
    expected_losses = train_and_get_losses(reference_trainer)
    assert len(expected_losses) == 10
    assert_close(train_and_get_losses(trainer), expected_losses, 1e-4)
    assert_close(trainer.evaluate()["eval_loss"], reference_trainer.evaluate()["eval_loss"], 1e-4)
    checkpoints = list(tmp_path.glob("*/checkpoint-10"))
    assert len(checkpoints) == 2
    for library in (minibert, transformers):
        for checkpoint in checkpoints:
            model = getattr(library, class_name).from_pretrained(checkpoint)
            assert_close(model(**INPUTS).logits, trainer.model(**INPUTS).logits, 1e-3)
            tokenizer = library.BertTokenizer.from_pretrained(checkpoint)
            assert tokenizer(TEXTS[0])["input_ids"] == trainer.train_dataset[0]["input_ids"]


def test_trainer_supports_accumulation_checkpointing_and_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    arguments = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "report_to": "tensorboard"}
    trainer = create_trainer(
        minibert, SEQUENCE_CLASSIFIER, tmp_path / "minibert", per_device_train_batch_size=4, **arguments
    )
    reference_trainer = create_trainer(
        transformers, SEQUENCE_CLASSIFIER, tmp_path / "transformers", per_device_train_batch_size=8
    )
    expected = train_and_get_losses(reference_trainer)
    assert_close(train_and_get_losses(trainer), expected, 1e-4)
    assert trainer.model.is_gradient_checkpointing
    accumulator = events.EventAccumulator(str(next(tmp_path.rglob("events.out.*")))).Reload()
    assert_close([event.value for event in accumulator.Scalars("train/loss")], expected, 1e-4)


@pytest.mark.parametrize("class_name", [SEQUENCE_CLASSIFIER, MASKED_LM])
def test_trainer_resumes_and_loads_best_model(class_name, tmp_path, caplog):
    arguments = {"save_steps": 5, "eval_steps": 5, "eval_strategy": "steps", "load_best_model_at_end": True}
    uninterrupted_trainer = create_trainer(minibert, class_name, tmp_path, **arguments)
    resumed_trainer = create_trainer(minibert, class_name, tmp_path, **arguments)
    expected = train_and_get_losses(uninterrupted_trainer)
    actual = train_and_get_losses(resumed_trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    assert len(actual) == 10
    assert "missing keys" not in caplog.text
    if class_name == SEQUENCE_CLASSIFIER:  # the state of the masking collator is not part of a checkpoint
        assert_close(actual, expected, 1e-5)


def test_mixed_precision_checkpoint_loads_as_classifier(tmp_path, request, monkeypatch):
    """accelerate wraps `forward`, and the checkpoint must not record that as a custom module."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # transformers 4 sets it, so it must be restored
    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(True))
    trainer = create_trainer(minibert, SEQUENCE_CLASSIFIER, tmp_path, bf16=True, max_steps=1)
    trainer.train()
    assert "forward" in vars(trainer.model)
    assert minibert.Classifier.load(tmp_path / "checkpoint-1").predict("a").score > 0


def test_trainer_supports_subclass_that_forwards_keywords(tmp_path):
    class ForwardsKeywords(minibert.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels, **kwargs):
            return super().forward(input_ids, attention_mask, labels=labels, **kwargs)

    library = SimpleNamespace(BertTokenizer=minibert.BertTokenizer, BertForSequenceClassification=ForwardsKeywords)
    actual = train_and_get_losses(create_trainer(library, SEQUENCE_CLASSIFIER, tmp_path, max_steps=2))
    expected = train_and_get_losses(create_trainer(transformers, SEQUENCE_CLASSIFIER, tmp_path, max_steps=2))
    assert_close(actual, expected, 1e-4)


def test_class_attribute_is_unchanged_outside_trainer(tokenizer):
    model = minibert.BertModel.from_pretrained(TOY)
    assert not isinstance(model, transformers.PreTrainedModel)
    assert model.__class__ is minibert.BertModel
    assert type(pickle.loads(pickle.dumps(tokenizer))) is minibert.BertTokenizer
    subclass = type("Sharded", (minibert.BertModel,), {})
    model.__class__ = subclass  # as torch's FSDP and parametrize do
    assert type(model) is subclass


def test_accelerate_loop_matches_transformers(tmp_path):
    def train_and_predict(library):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        tokenizer = library.BertTokenizer.from_pretrained(TOY)
        model = library.BertForSequenceClassification.from_pretrained(TOY)
        rows = [{**tokenizer(text), "label": int(label == "pos")} for text, label in zip(TEXTS, LABELS, strict=True)]
        loader = torch.utils.data.DataLoader(rows, 8, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
        model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        directory = tmp_path / library.__name__
        save_options = {"is_main_process": accelerator.is_main_process, "save_function": accelerator.save}
        accelerator.unwrap_model(model).save_pretrained(directory, **save_options)
        return minibert.BertForSequenceClassification.from_pretrained(directory)(**INPUTS).logits

    assert_close(train_and_predict(minibert), train_and_predict(transformers))


def test_models_accept_transformers_config(tmp_path):
    config = transformers.AutoConfig.from_pretrained(TOY)
    model = minibert.BertForSequenceClassification.from_pretrained(TOY, config=config)
    assert_close(model(**INPUTS).logits, load_reference("BertForSequenceClassification/out")["logits"])
    config.num_labels = 7
    minibert.BertForTokenClassification(config).save_pretrained(tmp_path)
    assert transformers.AutoModelForTokenClassification.from_pretrained(tmp_path)(**INPUTS).logits.shape == (4, 12, 7)
    assert minibert.BertLayer(config)(torch.ones(1, 3, 32)).shape == (1, 3, 32)


def test_peft_prompt_tuning_matches_transformers():
    peft = pytest.importorskip("peft")
    results = []
    for library in (minibert, transformers):
        model = library.BertForSequenceClassification.from_pretrained(TOY)
        torch.manual_seed(0)
        tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=5)).eval()
        loss = tuned(**INPUTS, labels=torch.tensor([0, 1, 2, 0])).loss
        results.append([loss, *torch.autograd.grad(loss, tuned.prompt_encoder["default"].embedding.weight)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


@pytest.mark.parametrize("layout", ["auto", "packed", "padded"])
@pytest.mark.parametrize("class_name", CLASS_NAMES)
def test_all_gradients_match_transformers(class_name, layout):
    model = getattr(minibert, class_name).from_pretrained(TOY)
    reference = getattr(transformers, class_name).from_pretrained(TOY)
    labels = (INPUTS["input_ids"] % 3).masked_fill(INPUTS["attention_mask"] == 0, -100)
    if class_name == SEQUENCE_CLASSIFIER:
        labels = labels[:, 1]
    model(**INPUTS, labels=labels, layout=layout).loss.backward()
    reference(**INPUTS, labels=labels).loss.backward()
    for name, parameter in reference.named_parameters():
        assert_close(model.get_parameter(name).grad, parameter.grad)
