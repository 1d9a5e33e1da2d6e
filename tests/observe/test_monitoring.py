import asyncio
import json
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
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


@pytest.mark.parametrize(
    ("values", "usd"),
    [
        ("_x90 0.05+0x29", 0.05),  # a burst before the first scrape of a new series
        ("7+0x89 7.05+0x30", 0.05),
        ("7+0x89 0.02+0x10 0.05+0x19", 0.05),  # a restart
        ("7+0x40 _x30 7+0x49", 0),  # no scrapes when the range began
    ],
)
def test_the_spent_panel_shows_what_was_spent_in_its_range(tmp_path, values, usd):
    panels = json.loads((DEPLOY / "grafana" / "loopfuse.json").read_text())["panels"]
    query = next(panel for panel in panels if panel["title"] == "Spent")["targets"][0]["expr"].replace("$__range", "1h")
    check = {"expr": f"abs({query} - {usd}) < bool 0.002", "eval_time": "119m", "exp_samples": [{"value": 1}]}
    series = {"series": 'loopfuse_cost_usd_total{agent="new", model="big"}', "values": values}
    test = {"interval": "1m", "input_series": [series], "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")
