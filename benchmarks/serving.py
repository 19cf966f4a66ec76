"""`serve` against other servers, on loopback, in float32. The clients and the server run on the same cores."""

import asyncio
import base64
import json
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil

import embedfit
from benchmarks.harness import load_scifact

_REQUEST_HEADERS = "POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"


async def _run_client(port, model, texts, latencies, responses):
    """Send raw HTTP on one connection, to minimize the CPU time of the client."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for text in texts:
        fields = {"model": model, "input": text, "input_type": "document", "encoding_format": "base64"}
        body = json.dumps(fields).encode()
        head = f"{_REQUEST_HEADERS}Content-Length: {len(body)}\r\n\r\n"
        start = time.perf_counter()
        writer.write(head.encode() + body)
        reply = await reader.readuntil(b"\r\n\r\n")
        responses[text] = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", reply)[1]))
        latencies.append(time.perf_counter() - start)
        assert reply.startswith(b"HTTP/1.1 200"), responses[text]
        if b"connection: close" in reply.lower():
            writer.close()
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.close()


def _measure_load(port, model, texts, client_count, request_count):
    """Return requests per second, p50 and p99 latency in milliseconds, and the last response for each text."""
    queue = islice(cycle(texts), request_count)
    latencies = []
    responses = {}

    async def run_clients():
        await asyncio.gather(*(_run_client(port, model, queue, latencies, responses) for _ in range(client_count)))

    start = time.perf_counter()
    asyncio.run(run_clients())
    return request_count / (time.perf_counter() - start), *(1000 * np.percentile(latencies, [50, 99])), responses


@contextmanager
def _start_server(command, model):
    """Run `command`, with `{port}` replaced by a free port, until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = psutil.Popen(
        [str(argument).format(port=port) for argument in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        for _ in range(600):
            with suppress(OSError, AssertionError, asyncio.IncompleteReadError):
                _measure_load(port, model, ["ready?"], 1, 1)
                break
            time.sleep(0.2)
        yield port, process
    finally:
        for child in [*process.children(recursive=True), process]:
            child.kill()
        process.wait()


def _parse_embedding(response):
    embedding = json.loads(response)["data"][0]["embedding"]
    return np.frombuffer(base64.b64decode(embedding), np.float32) if isinstance(embedding, str) else np.array(embedding)


def _build_serve_command(model):
    return [sys.executable, "-m", "embedfit", "serve", model, "--port", "{port}"]


def benchmark_serve(options):
    """--rival NAME=COMMAND adds a server of the same model, with {port} in its command."""
    _, texts = load_scifact(options)
    script = [sys.executable, Path(__file__).with_name("baseline_server.py"), options.model, "{port}"]
    commands = {
        "embedfit": _build_serve_command(options.model),
        "sentence-transformers": script,
        "the same, batched": [*script, "batched"],
    }
    commands |= {
        name: shlex.split(command) for name, _, command in (server.partition("=") for server in options.servers)
    }
    expected = embedfit.Encoder(options.model).encode(texts[:50])
    embedfit_rates = {}
    for name, command in commands.items():
        with _start_server(command, options.model) as (port, _):
            _measure_load(port, options.model, texts[::-1], 32, 100)
            for client_count, request_count in ((32, int(1100 * options.scale)), (1, int(300 * options.scale))):
                rate, p50, p99, responses = _measure_load(port, options.model, texts, client_count, request_count)
                cosines = [
                    _parse_embedding(responses[text]) @ vector
                    for text, vector in zip(texts[:request_count], expected, strict=False)
                ]
                assert min(cosines) > 0.999, name
                ratio = embedfit_rates.setdefault(client_count, rate) / rate
                latency = f"p50 {p50:.1f} ms, p99 {p99:.1f} ms"
                print(f"{name}, {client_count} at once: {rate:.0f} requests/s, {latency}; {ratio:.2f}x", flush=True)


def benchmark_endurance(options):
    """Print the server's resident memory after each tenth of 100,000 requests."""
    texts = [" ".join(text.split()[: 2 + row % 4]) for row, text in enumerate(load_scifact(options)[1])]
    with _start_server(_build_serve_command(options.model), options.model) as (port, process):
        for _ in range(10):
            _measure_load(port, options.model, texts, 32, int(10_000 * options.scale))
            print(f"{process.memory_info().rss / 2**20:.0f}", end=" ", flush=True)
    print("MiB")
