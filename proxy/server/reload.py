"""Loading the policy again while serving: all of it or none."""

import asyncio

from proxy.policy.document import PolicyError
from proxy.policy.settings import Source
from proxy.server.runtime import Runtime


class Reloader:
    """Compares the file's content, so it doesn't matter whether an editor, a rename or a symlink changed it."""

    def __init__(self, runtime: Runtime, source: Source, content: bytes) -> None:
        self._runtime, self._source = runtime, source
        self._tried: bytes | None = content
        self._seen: bytes | None = content
        self._one_at_a_time = asyncio.Lock()

    async def poll(self) -> None:
        try:
            content: bytes | None = await asyncio.to_thread(self._source.read)
        except PolicyError:
            content = None
        # A file that is still being written is a valid policy with limits missing, so wait until it holds still.
        settled, self._seen = content == self._seen, content
        if settled and content != self._tried:
            await self.reload(content)

    async def reload(self, content: bytes | None = None) -> None:
        runtime = self._runtime
        async with self._one_at_a_time:
            try:
                self._tried = None
                self._tried = content = await asyncio.to_thread(self._source.read) if content is None else content
                if self._source.path and not content.strip():
                    raise PolicyError(
                        f"{self._source.path}: the file is now empty; to go back to the defaults, write version: 1"
                    )
                settings = await asyncio.to_thread(self._source.load, content, had_keys=runtime.settings.needs_keys)
            except PolicyError as error:
                runtime.observer.metrics.policy_ok.set(0)
                runtime.log.say("error", f"the old policy stays in force: {error}")
            else:
                runtime.use(settings)
                runtime.observer.metrics.policy_ok.set(1)
                runtime.log.say("info", "reloaded the policy")
                if settings.needs_keys and not settings.by_key:
                    until = "until a key is added or the proxy is restarted"
                    runtime.log.say("warning", f"the policy has no agent key left, so every call gets 401 {until}")
