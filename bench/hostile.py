"""`python -m bench.hostile`: how long each hostile body holds up other callers, and the memory it takes. Linux only."""

import http.client
import re
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from bench.contenders import POLICY, Contender, arena
from bench.hostile_bodies import BODIES, Body, result, schema

MOST_SECONDS = 0.25
MEMORY_CAP = 2 * 2**30  # of address space


def post(to: Contender, body: Body, sent: bytes) -> int:
    headers = {"Authorization": "Bearer sk-bench"} | ({"Content-Encoding": "gzip"} if body.is_zipped else {})
    with closing(http.client.HTTPConnection("127.0.0.1", to.port, timeout=120)) as connection:
        connection.request("POST", f"/v1/{body.path}", sent, headers)
        return connection.getresponse().status


def peak_megabytes(of: Contender) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{of.process.pid}/status").read_text())[0]) / 1000


def measure(proxy: Contender, body: Body) -> tuple[int, float, float, float]:
    """(its status, the longest wait of another caller, its CPU seconds, its peak megabytes)"""
    for warm_up in (result("ok"), schema({"type": "object"})):
        post(proxy, warm_up, warm_up.raw)
    Path(f"/proc/{proxy.process.pid}/clear_refs").write_text("5")  # the peak starts again from here
    sent, before, cpu, longest = body.sent, peak_megabytes(proxy), proxy.cpu_seconds(), 0.0
    with ThreadPoolExecutor() as pool, closing(http.client.HTTPConnection("127.0.0.1", proxy.port)) as other:
        status = pool.submit(post, proxy, body, sent)
        while not status.done():
            began = time.perf_counter()
            other.request("GET", "/healthz")
            other.getresponse().read()
            longest = max(longest, time.perf_counter() - began)
            time.sleep(0.005)
    return status.result(), longest, proxy.cpu_seconds() - cpu, peak_megabytes(proxy) - before


def main(wanted: list[str]) -> int:
    print("| Body | MB | Status | Longest wait, ms | CPU, ms | Memory, MB | Allowed, MB |\n|---" + "|---:" * 6 + "|")
    failures = 0
    for name in [name for name in BODIES if not wanted or any(word in name for word in wanted)]:
        body = BODIES[name]()
        with arena() as started:  # a new proxy, whose memory no earlier body has used
            proxy = started.loopfuse(started.mock().port, POLICY + "tools: {empty_results: mark}")
            resource.prlimit(proxy.process.pid, resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
            status, wait, cpu, memory = measure(proxy, body)
        size = len(body.raw) / 1e6
        allowed = 10 * size + 20
        failures += (has_failed := wait > MOST_SECONDS or memory > allowed or status == 500)
        figures = f"{size:.1f} | {status} | {wait * 1000:.0f} | {cpu * 1000:.0f} | {memory:.0f} | {allowed:.0f}"
        print(f"| {name} | {figures} |{' FAILED' * has_failed}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
