"""Serve a classifier over HTTP. The requests that arrive during one prediction form the next batch.

pip install fastapi uvicorn && python examples/serve.py runs/reviews
curl localhost:8000/predict --json '{"text": "Works as promised"}'
"""

import argparse
import asyncio
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, HTTPException

from minibert import Classifier, Prediction

MAX_BATCH_SIZE = 64
MAX_QUEUED_REQUESTS = 1024
MAX_TEXT_CHARACTERS = 100_000


def create_app(classifier: Classifier) -> FastAPI:
    app = FastAPI()
    queue: list[tuple[str, asyncio.Future[Prediction]]] = []
    model_lock = asyncio.Lock()

    async def predict_next_batch() -> None:
        texts, futures = zip(*queue[:MAX_BATCH_SIZE], strict=True)
        del queue[:MAX_BATCH_SIZE]
        try:
            predictions = await asyncio.to_thread(classifier.predict, texts)  # the event loop keeps accepting requests
            for future, prediction in zip(futures, predictions, strict=True):
                future.set_result(prediction)
        except Exception as error:
            for future in futures:
                future.set_exception(error)

    @app.post("/predict")
    async def predict_text(text: Annotated[str, Body(embed=True, max_length=MAX_TEXT_CHARACTERS)]) -> dict[str, object]:
        if len(queue) >= MAX_QUEUED_REQUESTS:
            raise HTTPException(503, "too many requests are waiting")
        future = asyncio.get_running_loop().create_future()
        queue.append((text, future))
        async with model_lock:
            while not future.done():  # the batch of an earlier request may have included this text
                await predict_next_batch()
        return future.result().to_dict()

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the directory or the ONNX file of a classifier of single texts")
    parser.add_argument("--port", type=int, default=8000, help="(default: %(default)s)")
    arguments = parser.parse_args()
    uvicorn.run(create_app(Classifier.load(arguments.model)), host="127.0.0.1", port=arguments.port)
