"""The body of a chat completion response, which the client library does not validate."""

import msgspec


class _ContentPart(msgspec.Struct):
    type: str = "text"
    text: str | None = None


class _Message(msgspec.Struct):
    content: str | list[_ContentPart | str] | None = None
    refusal: str | None = None
    reasoning: object = None
    reasoning_content: object = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    finish_reason: str | None = None


class _TokenDetails(msgspec.Struct):
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    completion_tokens_details: _TokenDetails | None = None


class Completion(msgspec.Struct, frozen=True):
    answer: str
    """The message text without the model's reasoning."""
    finish_reason: str | None
    is_refusal: bool
    has_reasoning: bool
    prompt_tokens: int
    """0 if the server does not report it, as for the other token counts."""
    completion_tokens: int
    total_tokens: int


class _Response(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


def parse_completion(body: bytes) -> Completion:
    """Raise `ValueError` if `body` is not a chat completion."""
    response = msgspec.json.decode(body, type=_Response)
    choice = response.choices[0] if response.choices else _Choice()
    message = choice.message or _Message()
    usage = response.usage or _Usage()
    content = message.content if isinstance(message.content, list) else [message.content or ""]
    parts = [_ContentPart(text=part) if isinstance(part, str) else part for part in content]
    part_types = {part.type for part in parts}
    text = "".join(part.text or "" for part in parts if part.type in ("text", "output_text"))
    prompt_tokens = usage.prompt_tokens or 0
    completion_tokens = usage.completion_tokens or 0
    return Completion(
        answer=strip_reasoning(text),
        finish_reason=choice.finish_reason,
        is_refusal=bool(message.refusal) or "refusal" in part_types,
        has_reasoning=bool(
            message.reasoning
            or message.reasoning_content
            or (usage.completion_tokens_details or _TokenDetails()).reasoning_tokens
            or part_types & {"thinking", "reasoning"}
            or strip_reasoning(text) != text.strip()
        ),
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        total_tokens=usage.total_tokens or prompt_tokens + completion_tokens,
    )


def strip_reasoning(text: str) -> str:
    """Keep what follows the last `</think>`. Many chat templates put the opening tag in the prompt."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()
