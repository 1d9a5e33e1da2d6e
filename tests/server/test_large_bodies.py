"""Bodies that are compressed, very large, or built to be slow. `bench/hostile.py` measures their time and memory."""

import gzip
import json
import sys
import zlib

import brotli
import pytest

from tests.support.histories import native, play
from tests.support.provider import call
from tests.support.proxies import user

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHAT = "/v1/chat/completions"
ENCODINGS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "zstd": zstd.compress,
    "br": lambda raw: brotli.compress(raw, quality=1),
}


def body(**fields):
    return json.dumps({"model": "big", "messages": [user("Hello")], "max_tokens": 100} | fields).encode()


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_a_compressed_body_is_read_and_limited_by_its_real_size(start, provider, encoding):
    proxy, pack, headers = await start(), ENCODINGS[encoding], {"Content-Encoding": encoding}
    assert (await proxy.send("POST", CHAT, data=pack(body()), headers=headers)).status == 200
    assert provider.seen[0].body["messages"] == [user("Hello")]
    assert "Content-Encoding" not in provider.seen[0].request.headers
    assert (await proxy.send("POST", CHAT, data=pack(b" " * 65 * 2**20), headers=headers)).code == "request_too_large"
    assert (await proxy.send("POST", CHAT, data=b"not packed at all", headers=headers)).code == "invalid_body"


@pytest.mark.parametrize(("value", "count"), [({}, 26_000), ([], 26_000), ("ab", 500_002), (1, 500_002)])
async def test_too_many_values_are_refused_before_they_are_decoded(start, provider, value, count):
    answer = await (await start()).send("POST", CHAT, data=body(metadata=[value] * count))
    assert (answer.status, answer.code, provider.seen) == (413, "request_too_large", [])
    assert ("25,000 objects and arrays" if count < 500_000 else "500,000 keys and values") in answer.json["error"][
        "message"
    ]


async def test_the_token_arrays_of_a_full_embeddings_batch_fit(start, provider):
    batch = json.dumps({"model": "small", "input": [[12345] * 146] * 2048}).encode()
    assert (await (await start()).send("POST", "/v1/embeddings", data=batch)).status == 200


async def test_too_many_fields_are_refused(start):
    answer = await (await start()).send("POST", CHAT, data=body(**{f"f{number}": 0 for number in range(1000)}))
    assert (answer.status, answer.json["error"]["message"]) == (413, "The request body has more than 1,000 fields.")


@pytest.mark.parametrize("unit", ["{[,", '\\"{,', '"",[', "\\{,"])
async def test_punctuation_inside_a_string_is_no_value(start, provider, unit):
    sent = body(metadata={"text": unit * 600_000})
    assert (await (await start()).send("POST", CHAT, data=sent)).status == 200
    assert provider.seen[0].body["metadata"] == {"text": unit * 600_000}


@pytest.mark.parametrize(("middle", "code"), [(lambda step: "same", "loop_detected"), ("row {}".format, None)])
async def test_long_results_are_still_told_apart_by_their_middle(start, provider, middle, code):
    def result(step):
        lines = "a line of a long file\n" * 7500
        return f"{lines}{middle(chr(ord('a') + step))}\n{lines}"

    provider.brain = lambda seen: call("read", path="big.txt")
    answers = await play(await start("conversation: {max_usd: 1000}\nbudgets: []"), native, result, 9)
    assert answers[-1].code == code


@pytest.mark.parametrize("place", ["enum", "const", "examples"])
async def test_a_slow_pattern_is_given_up_wherever_it_hides(start, provider, place):
    proxy, provider.brain = await start("tools: {invalid_calls: reask}"), call("status", job="a" * 60 + "!")
    for pattern, actions in (("^(a+)+$", [""]), ("^b", ["reasked"])):
        schema = {"properties": {"job": {"$ref": f"#/$defs/{place}"}}, "$defs": {place: {"pattern": pattern}}}
        tool = {"type": "function", "function": {"name": "status", "parameters": schema}}
        assert (await proxy.chat([user(pattern)], tools=[tool])).actions == actions
