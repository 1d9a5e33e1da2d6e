"""Whether the standard `OTEL_*` variables ask for traces. Unless they do, the SDK is never imported."""

import os
from collections.abc import Mapping
from typing import Protocol

from proxy.core.clock import Clock
from proxy.engine.outcome import Outcome
from proxy.observe.log import Log
from proxy.observe.record import CallRecord

_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class Traces(Protocol):
    def called(self, record: CallRecord, outcome: Outcome, headers: Mapping[str, str]) -> None: ...

    async def close(self) -> None: ...


def _setting(*names: str) -> str:
    return next(filter(None, (os.environ.get(f"OTEL_{name}", "").strip().lower() for name in names)), "")


def open_traces(clock: Clock, log: Log) -> tuple[Traces | None, list[str]]:
    """Also gives warnings: a mistake here must not keep the proxy from guarding."""
    has_endpoint = _setting("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    names = [name.strip() for name in (_setting("TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")).split(",")]
    if "none" in names or _setting("SDK_DISABLED") == "true":
        return None, []
    protocol = _setting("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    if "otlp" in names and protocol not in _EXPORTERS:
        return None, [f"traces are off: the OTLP protocol must be {' or '.join(_EXPORTERS)}"]
    try:
        from proxy.observe.spans import Spans

        return Spans([_EXPORTERS[protocol] if name == "otlp" else name for name in names], clock, log), []
    except (ImportError, KeyError):
        return None, [f"traces are off: the exporter {', '.join(names)} is not installed; pip install 'loopfuse[otel]'"]
    except (ValueError, OSError) as error:
        return None, [f"traces are off: an OTEL_ variable is wrong ({type(error).__name__})"]
