"""examples/serve.py answers each request with its own prediction, and batches concurrent requests."""

import json
import runpy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from minibert import Classifier
from tests.support.helpers import ROOT, TOY, generate_reviews

testclient = pytest.importorskip("fastapi.testclient")
EXAMPLE_PATH = ROOT / "examples" / "serve.py"


@pytest.fixture(scope="module")
def classifier():
    return Classifier.fit(*generate_reviews(60), model=TOY, lr=3e-3, epochs=2, device="cpu", quiet=True)


class BlockedClassifier:
    """Records its batches. The first one waits for `is_released`, so that the other requests accumulate."""

    def __init__(self, classifier):
        self.classifier = classifier
        self.batches = []
        self.is_released = threading.Event()

    def predict(self, texts):
        self.batches.append(texts)
        assert self.is_released.wait(30)
        if "invalid" in texts:
            raise ValueError("invalid text")
        return self.classifier.predict(texts)


def create_client(classifier, **constants):
    create_app = runpy.run_path(str(EXAMPLE_PATH))["create_app"]
    create_app.__globals__.update(constants)
    return testclient.TestClient(create_app(classifier), raise_server_exceptions=False)


def post_concurrently(client, blocked, texts):
    with client, ThreadPoolExecutor(len(texts)) as executor:
        responses = executor.map(lambda text: client.post("/predict", json={"text": text}), texts)
        time.sleep(0.5)
        blocked.is_released.set()
        return list(responses)


def test_concurrent_requests_share_batches_and_get_their_own_results(classifier):
    texts, _ = generate_reviews(20, seed=1)
    blocked = BlockedClassifier(classifier)
    responses = post_concurrently(create_client(blocked, MAX_BATCH_SIZE=8), blocked, texts)
    for text, response in zip(texts, responses, strict=True):
        expected = classifier.predict(text)
        assert response.json() == {"label": expected.label, "score": pytest.approx(expected.score, abs=1e-5)}
    assert sorted(text for batch in blocked.batches for text in batch) == sorted(texts)
    assert max(map(len, blocked.batches)) == 8


def test_full_queue_rejects_requests(classifier):
    blocked = BlockedClassifier(classifier)
    responses = post_concurrently(create_client(blocked, MAX_QUEUED_REQUESTS=2), blocked, ["good"] * 12)
    assert {response.status_code for response in responses} == {200, 503}


def test_server_continues_after_invalid_request_and_failed_batch(classifier):
    blocked = BlockedClassifier(classifier)
    blocked.is_released.set()
    bodies = [{}, {"text": 1}, {"text": "a" * 100_001}, {"text": "invalid"}, {"text": ""}, {"text": "good"}]
    with create_client(blocked) as client:
        assert [client.post("/predict", json=body).status_code for body in bodies] == [422, 422, 422, 500, 200, 200]


def test_prediction_converts_to_json(classifier):
    prediction = classifier.predict("good", top_k=2)
    top = [{"label": label, "score": score} for label, score in prediction.top]
    assert json.loads(json.dumps(prediction.to_dict())) == {**top[0], "top": top}
    assert classifier.predict("good", min_score=1).to_dict() == {"label": None, "score": prediction.score}
