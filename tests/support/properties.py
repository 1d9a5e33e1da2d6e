"""What must hold for any input to each parser. The property tests and the fuzzer both call these."""

from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from proxy.apis.api import Sending
from proxy.apis.body import decode, encode, parse_reply, parse_request
from proxy.apis.chat import CHAT
from proxy.apis.messages import MESSAGES
from proxy.apis.responses import RESPONSES
from proxy.apis.single_shot import COMPLETIONS, EMBEDDINGS
from proxy.apis.sse import EventSplitter, event_data
from proxy.apis.view import Reply
from proxy.conversation.memory import Memory, pack, unpack
from proxy.conversation.recognise import Trail
from proxy.guards import answer, context, judge, tools
from proxy.guards.bounds import Prompt
from proxy.policy.document import PolicyError
from proxy.policy.load import parse_policy
from proxy.refusal import Refusal
from proxy.server.settings import Settings
from proxy.upstream import failures
from proxy.upstream.dialects import DIALECTS

RULES = parse_policy(b"{tools: {empty_results: mark, max_result_chars: 200}, loops: {temperature: 1}}")
VIEWS = [
    api.read({"model": "m", "messages": [{"role": "user"}], "max_tokens": 1}) for api in (CHAT, RESPONSES, MESSAGES)
]


def check_policy_parser(content):
    try:
        Settings(parse_policy(content, "p.yaml"), {}, Path("/nonexistent"))
    except PolicyError as mistake:
        assert str(mistake)


def check_request_parser(raw):
    """A request is refused, or survives every guard and edit as valid JSON."""
    for api in (CHAT, RESPONSES, MESSAGES, COMPLETIONS, EMBEDDINGS):
        try:
            view = api.read(parse_request(raw), raw)
        except Refusal as refusal:
            assert 400 <= refusal.status < 500
            continue
        Prompt(view)
        for dialect in ("generic", "mistral", "gemini", "deepseek"):
            sending = Sending("other", DIALECTS[dialect], 7, "max_tokens", True, foreign=True)
            assert decode(api.wire_bytes(view, sending))["model"] == "other"
        if api.takes_batches:
            continue
        trail, memory = Trail(view, "scope"), Memory()
        trail.probes()
        for is_new in (True, False):
            standing = judge.Standing(memory, 1, 0, is_new)
            verdict = judge.judge(view, standing, RULES)
            assert b"NOTE" in encode(judge.with_notes(judge.edited(view, verdict, RULES), ["NOTE"]).body)
            reply = Reply(view.turns[-1].text, view.turns[-1].calls) if view.turns else Reply()
            judge.remember(reply, standing, RULES, 2, history_is_hidden=True)
            trail.marks(reply, echoes_ids=False)
            tools.call_fault(view, reply)
        assert unpack(pack(memory)) == memory
        answer.in_agents_format(api.for_last_answer(view), "text")
        with suppress(Refusal):
            context.trim(view, context.Room(len(raw) // 5 + 1, None, 1, ""))


def check_stream_parser(stream, cuts):
    """However it is split, the same events come out, nothing is lost, and no reader raises."""
    whole, split = EventSplitter(), EventSplitter()
    edges = [0, *sorted(cut % (len(stream) + 1) for cut in cuts), len(stream)]
    events = [event for start, end in pairwise(edges) for event in split.feed(stream[start:end])]
    assert events == whole.feed(stream)
    assert b"".join(events) + split.rest() == stream
    for view in VIEWS:
        reader = view.api.stream_reader(view, Sending("m", DIALECTS["openrouter"], None, "", True))
        for data in filter(None, map(event_data, events)):
            reader.read(data)
            failures.from_response(429, data, {}, 0)
            if type(body := parse_reply(data)) is dict:
                failures.from_error_in_reply(view.api.read_reply(body, DIALECTS["openrouter"]).error or body, 0)
        usage = reader.reply().usage
        assert usage is None or min(usage.input, usage.output) >= 0
