"""Fixtures for the tests of the tasks."""

import pytest

from tests.support.helpers import TOY


@pytest.fixture
def write_file(tmp_path):
    """Provide a function that writes a UTF-8 file without newline conversion, and returns its path."""

    def write_content(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode())
        return path

    return write_content


@pytest.fixture
def run_padded_model(tokenizer):
    """Provide a function that returns the inputs and outputs of the padded model, which is the reference."""

    def run_model(model_class, texts, directory=TOY):
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return inputs, model_class.from_pretrained(directory)(**inputs, layout="padded")

    return run_model
