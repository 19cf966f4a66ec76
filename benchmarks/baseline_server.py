"""The baseline server: sentence-transformers behind Starlette.

python benchmarks/baseline_server.py MODEL PORT [batched]
"""

import asyncio
import base64
import sys

import uvicorn
from sentence_transformers import SentenceTransformer
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

model = SentenceTransformer(sys.argv[1])
pending = []
model_lock = asyncio.Lock()


async def encode(text):
    """With `batched`, the request that acquires the lock also encodes all other pending requests."""
    future = asyncio.get_running_loop().create_future()
    pending.append((text, future))
    async with model_lock:
        if not future.done():
            batch = pending[: None if "batched" in sys.argv else 1]
            del pending[: len(batch)]
            vectors = await asyncio.to_thread(model.encode, [text for text, _ in batch])
            for (_, batch_future), vector in zip(batch, vectors, strict=True):
                batch_future.set_result(vector)
    return future.result()


async def handle_embeddings(request):
    vector = await encode((await request.json())["input"])
    return JSONResponse({"data": [{"embedding": base64.b64encode(vector.tobytes()).decode()}]})


app = Starlette(routes=[Route("/v1/embeddings", handle_embeddings, methods=["POST"])])
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), access_log=False)
