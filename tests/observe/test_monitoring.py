import asyncio
import json
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import yaml

from proxy.demo.scenes import stage
from proxy.policy.settings import Source
from tests.support.proxies import until
from tests.support.redis_server import free_port, needs

DEPLOY = Path(__file__).parents[2] / "deploy"


def promtool(*arguments, text=None):
    done = subprocess.run([needs("promtool"), *arguments], cwd=DEPLOY, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_passes_the_configuration_and_the_rules_tests():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts_test.yml")


async def test_a_real_prometheus_has_data_for_every_panel_under_demo_traffic(tmp_path):
    panels = json.loads((DEPLOY / "grafana" / "loopfuse.json").read_text())["panels"]
    waiting = {
        target["expr"].replace("$__rate_interval", "1m").replace("$__range", "1h")
        for panel in panels
        for target in panel["targets"]
    }
    program, address = needs("prometheus"), f"127.0.0.1:{free_port()}"
    async with stage(0) as on:
        scrape = {"job_name": "loopfuse", "scrape_interval": "500ms", "static_configs": [{"targets": [on.url[7:]]}]}
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [scrape]}))
        flags = [
            f"--config.file={tmp_path}/prometheus.yml",
            f"--storage.tsdb.path={tmp_path}/data",
            f"--web.listen-address={address}",
        ]
        prometheus = subprocess.Popen([program, *flags], stderr=subprocess.DEVNULL)
        traffic = asyncio.create_task(on.keep_busy(0.05))

        async def all_have_data():
            for query in list(waiting):
                with suppress(httpx.TransportError, ValueError):
                    answer = (await on.http.get(f"http://{address}/api/v1/query", params={"query": query})).json()
                    if any(float(series["value"][1]) > 0 for series in answer["data"]["result"]):
                        waiting.remove(query)
            await asyncio.sleep(0.2)
            return not waiting

        try:
            with suppress(TimeoutError):
                await until(all_have_data, 60)
            metrics = (await on.http.get(f"{on.url}/metrics")).text
        finally:
            traffic.cancel()
            prometheus.kill()
            prometheus.wait()
    assert not waiting
    promtool("check", "metrics", text=metrics)
    rules = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]
    assert all(
        any(
            line.split("{")[0].split()[0] in rule["expr"]
            for line in metrics.splitlines()
            if line.startswith("loopfuse_")
        )
        for rule in rules[1:]
    )


def test_the_compose_file_mounts_what_exists_and_its_policy_loads():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    mounts = [
        volume.split(":")[0] for service in services.values() for volume in service["volumes"] if volume[0] == "."
    ]
    assert all((DEPLOY / mount).exists() for mount in mounts)
    environment = {name: f"value-of-{name}" for name in services["loopfuse-1"]["environment"]}
    assert Source(DEPLOY / "policy" / "policy.yaml", host="0.0.0.0", environment=environment).load().by_key
