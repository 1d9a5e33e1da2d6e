"""A thread that keeps paying in full for a prompt that should have been cached. This stops nothing."""

from zlib import crc32

from proxy.budget.estimate import only_adds
from proxy.budget.plan import Quote
from proxy.core.chat import Usage
from proxy.guards.verdict import Run
from proxy.policy.models import Deployment
from proxy.runs.state import CacheState

LEAST_TOKENS = 4096  # every provider caches a prompt of this size
CACHED_SECONDS = 300
LEAST_READ = 0.25  # of the prompt before
MISSES = 4
WHY = {
    "tools": "its tools keep changing",
    "system prompt": "its system prompt keeps changing",
    "history": "its earlier history keeps changing",
    "unknown": "its tools, system prompt and history stay the same, so look at its cache marks and the upstream",
}


def after_reply(run: Run, quote: Quote, usage: Usage | None) -> CacheState:
    if not usage or usage.input < LEAST_TOKENS:
        return CacheState()
    prompt, deployment = quote.prompt, quote.deployment
    before, system = run.prompt.cache, crc32(run.recogniser.system)
    tools = crc32(run.request.body.parts.get("tools", b""))
    is_warm = before.deployment == deployment.key and run.now - before.at < CACHED_SECONDS
    part = ""
    if is_warm and usage.cached < LEAST_READ * min(before.tokens, usage.input):
        changes = {"tools": tools != before.tools, "system prompt": system != before.system}
        changes["history"] = not only_adds(run.prompt, prompt)
        part = next((name for name, changed in changes.items() if changed), "unknown")
        # Without writes, only a change explains a miss, and only where the provider caches unasked.
        if not usage.cache_write and (part == "unknown" or not _caches_unasked(run, deployment)):
            part = ""
    return CacheState(deployment.key, run.now, usage.input, tools, system, before.misses + 1 if part else 0, part)


def is_cached_at(run: Run, deployment: Deployment) -> bool:
    """Whether the thread has a large prompt there, which it would pay for again anywhere else."""
    cache = run.prompt.cache
    return cache.deployment == deployment.key and run.now - cache.at < CACHED_SECONDS and not lost_part(cache)


def lost_part(state: CacheState) -> str:
    return state.part if state.misses >= MISSES else ""


def _caches_unasked(run: Run, deployment: Deployment) -> bool:
    rates = deployment.price(run.now).rates(0)
    return run.request.api.name != "messages" and rates.cached < rates.input
