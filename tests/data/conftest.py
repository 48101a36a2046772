import pytest

from minibert import Classifier
from tests.data.helpers import FIT_OPTIONS, create_ticket_frame


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    Classifier.fit(create_ticket_frame(), text_column="said", label_column="queue", **FIT_OPTIONS).save(directory)
    return directory


@pytest.fixture
def create_file(tmp_path):
    def create(name, content, encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return create
