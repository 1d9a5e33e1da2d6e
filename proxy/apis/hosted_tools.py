"""What the provider's own tools add to the bill of a Responses call."""

from msgspec.structs import replace

from proxy.core.chat import Usage
from proxy.core.json import Json, as_count, as_dict, as_dicts, as_text

_DEAREST_IMAGE_MODEL = "gpt-image-1"
_IMAGE_TOKENS = 6240  # its largest image, at high quality


def most_calls(fields: Json, tools: list[Json], kind: str) -> int:
    """Of one kind of tool; 0 if the request sets no bound."""
    most = as_count(fields.get("max_tool_calls"))
    return most if most and any(as_text(tool.get("type")).startswith(kind) for tool in tools) else 0


def with_hosted_tools(usage: Usage, response: Json) -> Usage:
    items, reported = as_dicts(response.get("output")), as_dict(response.get("tool_usage"))
    kinds = [item.get("type") for item in items]
    billable = as_dict(reported.get("web_search")).get("num_requests")  # opening a page is a call, but is free
    images = _images(as_dict(reported.get("image_gen")), kinds.count("image_generation_call"), response)
    return replace(
        usage,
        searches=kinds.count("web_search_call") if billable is None else as_count(billable),
        file_searches=kinds.count("file_search_call"),
        extras=(images,) if images else (),
    )


def _images(counts: Json, calls: int, response: Json) -> Usage | None:
    prompt, output = as_count(counts.get("input_tokens")), as_count(counts.get("output_tokens"))
    if not (prompt or output or calls):
        return None
    tools = [tool for tool in as_dicts(response.get("tools")) if tool.get("type") == "image_generation"]
    named = as_text(tools[0].get("model")) if tools else ""
    doubt = "" if named and output else "an image whose model or tokens were not reported"
    output = output or calls * _IMAGE_TOKENS
    # Tokens are image tokens, the dearer kind, unless they are said to be text.
    text_in = as_count(as_dict(counts.get("input_tokens_details")).get("text_tokens"))
    text_out = as_count(as_dict(counts.get("output_tokens_details")).get("text_tokens"))
    return Usage(
        prompt, output, min(prompt, as_count(counts.get("cached_tokens"))),
        image_input=max(0, prompt - text_in),
        cached_image=as_count(as_dict(counts.get("cached_tokens_details")).get("cached_image_tokens")),
        image_output=max(0, output - text_out),
        model=named or _DEAREST_IMAGE_MODEL,
        doubt=doubt,
    )  # fmt: skip
