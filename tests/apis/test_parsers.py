import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.properties import check_request_parser, check_stream_parser

WORDS = """
model messages input role content type text tool_calls function name arguments id tool_call_id call_id output tools
parameters system user assistant tool tool_use tool_result tool_use_id function_call function_call_output image_url
item_reference choices delta index finish_reason usage prompt_tokens completion_tokens error code response item cost
response.completed response.output_text.delta content_block_delta content_block_start content_block message_delta
message_start message stop_reason partial_json Action: Observation: Thought: ``` <code> {"action":1}
""".split()  # noqa: SIM905
WORD = st.sampled_from(WORDS)
TEXT = st.lists(WORD | st.text(max_size=3), max_size=5).map("\n".join)
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | WORD | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORD, inner, max_size=4),
    max_leaves=12,
)
OBJECT = st.dictionaries(WORD, VALUE, max_size=4)
ROLE = st.sampled_from(["system", "user", "assistant", "tool"])
TURNS = st.lists(
    st.builds(lambda role, text, more: {"role": role, "content": text} | more, ROLE, TEXT, st.just({}) | OBJECT),
    max_size=6,
)


@settings(max_examples=300)
@given(TURNS, OBJECT)
def test_any_request_is_refused_or_survives_every_guard(turns, more):
    check_request_parser(json.dumps({"model": "m", "max_tokens": 9, "messages": turns, "input": turns} | more).encode())


@given(st.binary())
def test_any_bytes_as_a_request(raw):
    check_request_parser(raw)


EVENT = OBJECT.map(lambda data: b"data: " + json.dumps(data).encode())
STREAM = st.lists(
    EVENT
    | st.sampled_from([b"\n", b"\n\n", b"\r", b"\r\n", b": hi", b"data:", b"data: [DONE]"])
    | st.binary(max_size=3)
)


@settings(max_examples=300)
@given(STREAM.map(b"".join), st.lists(st.integers(0, 500), max_size=8))
def test_any_stream_in_any_pieces(stream, cuts):
    check_stream_parser(stream, cuts)
