"""Points Codex at the private proxy of `loopfuse run`.

Codex ignores OPENAI_BASE_URL, so it gets the address as a `-c` override, which changes none of its files. For a command
that starts Codex itself, a `codex` put first on PATH runs this file as a script, with the standard library alone.
"""

import os
import shlex
import shutil
import signal
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

_SHIM_FOLDER = "loopfuse-codex-"
_SYSTEM_SETTINGS = Path("/etc/codex/config.toml")
_ADDRESS_KEYS = ("openai_base_url", "model_provider")


class Unguardable(Exception):
    """Codex would go round the proxy, or its key would go to another provider."""


@dataclass(frozen=True)
class Launch:
    """A command that starts Codex, and where Codex would send its calls."""

    command: Sequence[str]
    key: str  # the setting that holds the address
    address: str | None
    place: int  # where in the command an override beats the user's own

    def through(self, url: str) -> tuple[str, ...]:
        return (*self.command[: self.place], "-c", f'{self.key}="{url}"', *self.command[self.place :])


def is_codex(command: Sequence[str]) -> bool:
    return Path(command[0]).name == "codex"


def read_launch(command: Sequence[str], environment: Mapping[str, str]) -> Launch:
    flags = command[: command.index("--")] if "--" in command else command
    home = Path(environment.get("CODEX_HOME") or Path.home() / ".codex")
    files = [] if "--ignore-user-config" in flags else [home / "config.toml"]
    files += [home / f"{name}.config.toml" for _, name in _values(flags, "-p", "--profile")]
    settings: dict[str, Any] = {}
    for file in (_SYSTEM_SETTINGS, *files):
        settings |= _read(file)
    place = 1
    for end, override in _values(flags, "-c", "--config"):
        if override.strip().startswith(_ADDRESS_KEYS):
            settings, place = settings | _override(override), end
    provider = "--oss" if "--oss" in flags else settings.get("model_provider", "openai")
    key = "openai_base_url" if provider == "openai" else f"model_providers.{provider}.base_url"
    if provider != "openai" and key not in settings:
        raise Unguardable(f"Codex has no base_url for {provider}; describe it under model_providers in its config.toml")
    return Launch(command, key, str(settings.get(key, "")).rstrip("/") or None, place)


def _values(flags: Sequence[str], short: str, long: str) -> Iterator[tuple[int, str]]:
    """Each value of an option, with the index that follows it."""
    for at, flag in enumerate(flags):
        if flag in (short, long):
            yield from ((at + 2, value) for value in flags[at + 1 : at + 2])
        elif flag.startswith((short, f"{long}=")):
            yield at + 1, flag.removeprefix(long if flag.startswith(long) else short).removeprefix("=")


def _read(file: Path) -> dict[str, Any]:
    try:
        return _dotted(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise Unguardable(f"can't read Codex's {file}: {error}") from None


def _override(text: str) -> dict[str, Any]:
    key, _, value = map(str.strip, text.partition("="))
    with suppress(ValueError):
        return _dotted({key: tomllib.loads(f"value = {value}")["value"]})
    return {key: value}


def _dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        flat |= _dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


@contextmanager
def guarding(
    command: tuple[str, ...], environment: dict[str, str], url: str, implied_upstream: str | None
) -> Iterator[tuple[tuple[str, ...], dict[str, str]]]:
    """Gives the command and environment with which any Codex that they start calls `url`.

    `implied_upstream` is where the proxy forwards, unless the user chose that.
    """
    folders = [folder for folder in os.get_exec_path(environment) if not Path(folder).name.startswith(_SHIM_FOLDER)]
    installed = shutil.which("codex", path=os.pathsep.join(folders))
    if is_codex(command):
        program = installed if installed and command[0] == "codex" else command[0]
        command = read_launch((program, *command[1:]), environment).through(url)
    if not installed:
        yield command, environment
        return
    with TemporaryDirectory(prefix=_SHIM_FOLDER) as folder:
        start = shlex.join([sys.executable, "-I", __file__, url, implied_upstream or "", os.path.abspath(installed)])
        shim = Path(folder, "codex")
        shim.write_text(f'#!/bin/sh\nexec {start} "$@"\n')
        shim.chmod(0o700)
        yield command, environment | {"PATH": os.pathsep.join([folder, *folders])}


def _shim(url: str, implied_upstream: str, *command: str) -> None:
    try:
        launch = read_launch(command, os.environ)
        if implied_upstream and launch.address not in (None, url, implied_upstream):
            raise Unguardable(f"Codex has a provider of its own; give `loopfuse run` its {launch.key} as --upstream")
    except Unguardable as error:
        sys.exit(f"loopfuse: {error}")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and Codex would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], launch.through(url))


if __name__ == "__main__":
    _shim(*sys.argv[1:])
