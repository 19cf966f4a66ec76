"""Fine-tune search on your data, and measure whether it really got better."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from embedfit.encoding.encoder import Encoder
    from embedfit.indexes.index import Index
    from embedfit.pipelines.audit import audit
    from embedfit.pipelines.compare import compare
    from embedfit.pipelines.convert import convert
    from embedfit.pipelines.demo import demo
    from embedfit.pipelines.encode import encode
    from embedfit.pipelines.evaluate import evaluate
    from embedfit.pipelines.export import export
    from embedfit.pipelines.fit import fit
    from embedfit.pipelines.index import index
    from embedfit.pipelines.label import label
    from embedfit.pipelines.match import match
    from embedfit.pipelines.mteb import mteb
    from embedfit.pipelines.score import score
    from embedfit.pipelines.search import search
    from embedfit.pipelines.sentences import sentences
    from embedfit.pipelines.serve import serve
    from embedfit.pipelines.verify import verify
    from embedfit.utils.errors import CorruptFileError, EmbedfitError, InputError, ResourceError
    from embedfit.utils.process import tune_process

__version__ = "0.3.0.dev0"
__all__ = [
    "CorruptFileError",
    "EmbedfitError",
    "Encoder",
    "Index",
    "InputError",
    "ResourceError",
    "audit",
    "compare",
    "convert",
    "demo",
    "encode",
    "evaluate",
    "export",
    "fit",
    "index",
    "label",
    "match",
    "mteb",
    "score",
    "search",
    "sentences",
    "serve",
    "tune_process",
    "verify",
]

_MODULES = {
    **dict.fromkeys(["CorruptFileError", "EmbedfitError", "InputError", "ResourceError"], "utils.errors"),
    "Encoder": "encoding.encoder",
    "Index": "indexes.index",
    "tune_process": "utils.process",
}
"""The module of each public name. A name that is not listed is a function in `pipelines.<name>`."""


def __getattr__(name: str) -> Any:
    """Import each public name on first use, so that `import embedfit` loads no heavy library."""
    if name not in __all__:
        raise AttributeError(f"module 'embedfit' has no attribute {name!r}")
    module_name = _MODULES.get(name, f"pipelines.{name}")
    return getattr(import_module(f"embedfit.{module_name}"), name)


def __dir__() -> list[str]:
    return __all__
