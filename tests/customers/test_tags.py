import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.core.tags import tag_pattern, tags_from, tags_text
from proxy.observe.log import _readable
from proxy.observe.record import CallRecord
from proxy.policy.document import PolicyError
from proxy.policy.load import parse_policy

POLICY = "{tags: [customer, feature, user], agents: {bot: {tags: {feature: support}}}}"
CLAUDE = {"device_id": "d1", "account_uuid": "", "session_id": "s1"}


def header(text):
    return {"headers": {"x-loopfuse-tags": text}}


@pytest.mark.parametrize(
    ("request_", "tags"),
    [
        (header(" Customer = M%C3%BCller%2FS%C3%B6hne ,other=x,"), {"customer": "Müller/Söhne"}),
        (header("customer=Müller & Co+1"), {"customer": "Müller & Co+1"}),
        (header("customer=a") | {"metadata": {"customer": "b", "user": 7, "x": {}}}, {"customer": "a", "user": "7"}),
        (header("customer=") | {"metadata": {"customer": None}}, {}),
        (header("feature=x") | {"path": "/agents/bot/v1/chat/completions"}, {"feature": "support"}),
        ({"user": "ann"}, {"user": "ann"}),
        ({"user": "sk-caller"}, {}),
        ({"safety_identifier": "ann"}, {"user": "ann"}),
        ({"metadata": {"user_id": json.dumps(CLAUDE)}}, {"user": '{"device_id":"d1","account_uuid":""}'}),
        ({"metadata": {"user_id": "user_1_session_" + "a" * 36}}, {"user": "user_1"}),
    ],
)  # fmt: skip
async def test_where_tags_come_from(start, provider, request_, tags):
    proxy = await start(POLICY)
    assert (await proxy.chat(**request_)).status == 200
    assert (
        proxy.logged()[-1].get("tags", {}) == (await proxy.admin("conversations"))["conversations"][0]["tags"] == tags
    )
    assert "x-loopfuse-tags" not in provider.seen[0].headers


async def test_a_header_may_come_in_several_lines(start):
    proxy = await start(POLICY)
    lines = [("x-loopfuse-tags", "customer=a"), ("x-loopfuse-tags", "feature=b")]
    async with proxy.http.get(f"{proxy.url}/v1/loopfuse/balance", headers=lines) as response:
        assert (await response.json())["tags"] == {"customer": "a", "feature": "b"}


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (header("acme"), "like customer=acme"),
        (header("customer=Smith, Jones"), "%2C"),
        (header("customer=a, customer=b"), "two values"),
        (header("customer=100%"), "%25"),
        (header("customer=M%FCller"), "UTF-8"),
        (header("customer=" + "%C3%BC" * 257), "longer than 256"),
        (header(",".join(f"t{number}=x" for number in range(17))), "more than 16"),
        ({"metadata": {"customer": ["a"]}}, "must be text"),
        ({"user": "u" * 257}, "longer than 256"),
    ],
)
async def test_bad_tags_are_refused_with_their_cause(start, provider, request_, words):
    answer = await (await start(POLICY)).chat(**request_)
    assert (answer.status, answer.code, provider.seen) == (400, "invalid_tags", [])
    assert words in answer.json["error"]["message"]


async def test_shadow_mode_only_says_that_it_would_refuse_bad_tags(start):
    answer = await (await start(POLICY, shadow=True)).chat(user="u" * 257)
    assert (answer.status, answer.headers["x-loopfuse-would-stop"]) == (200, "invalid_tags")


async def test_customers_who_say_the_same_are_apart(start):
    proxy, history = await start(POLICY), [{"role": "user", "content": "Where is my order of three blue chairs?"}]
    first = await proxy.chat(history, metadata={"customer": "a"})
    history += [first.message, {"role": "user", "content": "And when will it arrive at the warehouse?"}]
    assert (await proxy.chat(history, metadata={"customer": "b"})).conversation != first.conversation
    assert (await proxy.chat(history, **header("customer=a"))).conversation == first.conversation


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ("budgets: [{name: a, scope: tag, max_usd: 1}]", "go together"),
        ("{tags: [customer], budgets: [{name: a, tag: customer, max_usd: 1}]}", "go together"),
        ("budgets: [{name: a, scope: tag, tag: customer, max_usd: 1}]", "add it to tags"),
        ("budgets: [{name: a, when: {plan: free}, max_usd: 1}]", "add it to tags"),
        ("{tags: plan, budgets: [{name: a, when: {plan: }, max_usd: 1}]}", "when.plan"),
        ("agents: {a: {tags: {plan: free}}}", "add it to tags"),
        ("tags: [model]", "another name"),
        ("tags: customer, plan", "a name is"),
        ("agents: {a: {keys: [{expires: 2027-03-01}]}}", "either sha256 or env"),
        ("agents: {a: {keys: [{env: KEY, expires: 01/03/2027}]}}", "like 2027-03-01"),
    ],
)
def test_mistakes_in_the_policy(policy, words):
    with pytest.raises(PolicyError, match=re.escape(words)):
        parse_policy(policy.encode())


@given(st.dictionaries(st.sampled_from(["a", "b", "ab"]), st.text(min_size=1)), st.text(min_size=1))
def test_any_text_is_stored_and_found_as_itself(tags, other):
    assert tags_from(text := tags_text(tags)) == tags
    assert (tag_pattern("b", other) in text) == (tags.get("b") == other)
    assert re.sub(r"\x1b\[\d+m", "", _readable(CallRecord(tags=tags)), count=2).isprintable()
