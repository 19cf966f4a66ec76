"""The Prometheus metrics of `/metrics`. Their labels contain only paths and statuses, never a client's text."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from embedfit.server.batching import Batcher


class Metrics(Collector):
    def __init__(self, batcher: Batcher, count_open_requests: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        self._batcher = batcher
        self._count_open_requests = count_open_requests
        self._requests = Counter("embedfit_requests", "Completed requests.", ["path", "status"], registry=self.registry)
        self._latency = Histogram("embedfit_request_seconds", "Request latency.", ["path"], registry=self.registry)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def record_request(self, path: str, status: int, seconds: float) -> None:
        self._requests.labels(path, status).inc()
        self._latency.labels(path).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("embedfit_requests_under_way", "Requests in progress.", self._count_open_requests())
        yield CounterMetricFamily("embedfit_batches", "Batches that the model encoded.", self._batcher.batch_count)
        yield CounterMetricFamily("embedfit_tokens", "Tokens that the model encoded.", self._batcher.token_count)
