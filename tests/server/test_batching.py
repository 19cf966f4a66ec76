import asyncio
from types import SimpleNamespace

import numpy as np

from embedfit.server.batching import Batcher
from embedfit.text.spans import Span
from embedfit.text.tokens import pack_token_ids, unpack_token_ids


def test_requests_share_batches_and_long_request_does_not_starve_short_ones():
    batches = []

    def pool_to_first_token(spans, advance):
        batches.append([int(unpack_token_ids(span.sequence)[0]) for span in spans])
        return np.array(batches[-1], np.float32)[:, None]

    backend = SimpleNamespace(dimension=1, device="cpu", pool=pool_to_first_token)
    batcher = Batcher()

    async def send_request(token_ids, length):
        spans = [Span(pack_token_ids([token_id] * length), 0, length) for token_id in token_ids]
        pooled = await batcher.pool(backend, spans)
        assert pooled.ravel().tolist() == list(token_ids)

    async def send_all_requests():
        long_request = send_request(range(100, 400), 200)
        await asyncio.gather(long_request, *(send_request([token_id], 10) for token_id in range(30)))

    asyncio.run(send_all_requests())
    assert set(range(30)) <= set(batches[0])
    assert batcher.batch_count == len(batches) > 30
    assert batcher.token_count == 300 * 200 + 30 * 10
