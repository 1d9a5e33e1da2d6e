"""There is no Docker engine in CI, so the Dockerfile's own steps are rehearsed in a temporary folder."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.proxies import Proxy, command_environment
from tests.support.redis_server import free_port

ROOT = Path(__file__).parents[2]


def instructions(name):
    return re.findall(rf"^{name} (.+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)


async def test_the_dockerfiles_steps_give_a_healthy_proxy(tmp_path, provider):
    source, data = tmp_path / "src", tmp_path / "data"
    source.mkdir()
    data.mkdir()

    def moved(text):
        return text.replace("/opt/loopfuse", f"{tmp_path}/opt").replace("/data", str(data))

    for copy in instructions("COPY")[:-1]:
        for name in copy.split()[:-1]:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    subprocess.run(
        moved(instructions("RUN")[0]).replace("python -m", f"{sys.executable} -m"),
        shell=True,
        cwd=source,
        check=True,
        capture_output=True,
    )
    shutil.rmtree(source)
    variables = dict(pair.split("=", 1) for pair in moved(instructions("ENV")[0]).replace("$PATH", os.defpath).split())
    variables |= {"LOOPFUSE_HOST": "127.0.0.1", "LOOPFUSE_PORT": str(free_port()), "LOOPFUSE_UPSTREAM": provider.url}
    options = {"env": command_environment(tmp_path, **variables), "cwd": data}
    health_check = json.loads(instructions("HEALTHCHECK")[0].partition("CMD")[2])
    assert subprocess.run(health_check, capture_output=True, **options).returncode != 0
    assert subprocess.run(["loopfuse", "init", "shadow"], **options).returncode == 0

    command = json.loads(instructions("ENTRYPOINT")[0]) + json.loads(instructions("CMD")[0])
    server = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, **options)
    proxy = Proxy(f"http://127.0.0.1:{variables['LOOPFUSE_PORT']}")
    try:
        assert b"--price" in await server.stdout.read(9999)
        assert subprocess.run(health_check, **options).returncode == 0
        assert ((await proxy.chat()).status, (await proxy.send("GET", "/dashboard/app.js")).status) == (200, 200)
    finally:
        await proxy.http.close()
        server.terminate()
    assert (await server.wait(), (data / "ledger.db").exists(), instructions("USER")) == (0, True, ["10001"])


def test_the_wheel_holds_every_file_of_the_package_and_the_presets(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    wanted = {str(path.relative_to(ROOT)) for path in (ROOT / "proxy").rglob("*.*") if path.suffix != ".pyc"}
    assert wanted | {"proxy/policy/presets/default.yaml"} <= packed
