"""Brings a chat into the form that transformers' templates take, from OpenAI's, ShareGPT's or Alpaca's.

A fault is a ValueError, to which the caller adds the row's place.
"""

import json
from typing import Any, NamedTuple

Message = dict[str, Any]
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "gpt-4", "chatgpt", "model", "bot", "ai", "bard", "bing", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
WEIGHTS = dict.fromkeys(("1", "1.0", "true"), True) | dict.fromkeys(("0", "0.0", "false"), False)


class Chat(NamedTuple):
    """Each message has a role and a text as its content. An answer with the `weight` 0 has no loss."""

    messages: list[Message]
    options: dict[str, Any]  # for the template, such as its `tools`


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def reasoning_fields(reasoning: str) -> dict[str, str]:
    """Templates look for reasoning under either name."""
    return {"reasoning_content": reasoning, "thinking": reasoning}


def text_of(value: object) -> str:
    """Give a cell's text, or that of a list of parts. A cell with no words in it is empty."""
    if isinstance(value, str):
        return "" if value.isspace() else value
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    if isinstance(value, (int, float)):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        for part in value:
            if not isinstance(part.get("text"), str):
                raise ValueError(f"a part of the content is no text, and the recipe trains on text alone: {part!s:.60}")
        return text_of("".join(part["text"] for part in value))
    raise ValueError(f"expected text, not {value!s:.60}")


def parsed(value: Any, name: str, kind: type) -> Any:
    """Give a list or a dict, which tables and many data sets store as JSON in a string."""
    try:
        value = json.loads(value, strict=False) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"its {name} isn't valid JSON: {value:.60}") from None
    if not isinstance(value, kind):
        raise ValueError(f"its {name} must be {'a list' if kind is list else 'an object'}, not {value!s:.60}")
    return value


def has_loss(value: object, name: str) -> bool:
    if (spelling := str(value).strip().casefold()) not in WEIGHTS:
        raise ValueError(f"its {name} is {value!r}. That must be 1, or 0 for an answer that isn't to be trained on")
    return WEIGHTS[spelling]


def messages_of(value: Any, name: str) -> list[Message]:
    """Read a list of messages, or of pairs of a question and its answer."""
    messages = []
    for each in parsed(value, name, list):
        if isinstance(each, list) and len(each) == 2:
            messages += [message({"role": role, "content": text}) for role, text in zip(("user", "assistant"), each)]
        elif isinstance(each, dict) and isinstance(each.get("role", each.get("from")), str):
            messages.append(message(each))
        else:
            raise ValueError(f'each of its {name} needs a "role" and a "content", unlike {each!s:.60}')
    return messages


def message(given: Message) -> Message:
    fields = {key: value for key, value in given.items() if value is not None and (value or key != "tool_calls")}
    spelling = fields.pop("role", None) or fields.pop("from", "")
    role = _ROLE_OF.get(spelling.strip().casefold(), spelling)
    content = fields.pop("content" if "content" in fields else "value", fields.get("refusal"))
    if role == "tool" and isinstance(content, (dict, list)) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if spelling == "function_call":
        fields["tool_calls"], content = content, ""
    content = text_of(content)
    if role != "assistant":
        if not content and not given.keys() & {"content", "value"}:
            raise ValueError(f'a message has no "content": {given!s:.60}')
        return {"role": role, "content": content, **fields}

    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if calls:
        calls = parsed(calls, "tool call", object)
        fields["tool_calls"] = [_call(each) for each in (calls if isinstance(calls, list) else [calls])]
    if reasoning := next(filter(None, [text_of(fields.pop(name)) for name in REASONING if name in fields]), ""):
        fields |= reasoning_fields(reasoning)
    weights = [has_loss(fields.pop(name), name) for name in _WEIGHT_KEYS if name in fields]
    if not all(weights) or not (content or calls or fields.get("function_calls")):
        fields["weight"] = 0
    return {"role": role, "content": content, **fields}


def _is_parts(content: Any) -> bool:
    kinds = [isinstance(each, dict) and each.get("type") for each in content] if isinstance(content, list) else []
    return bool(kinds) and all(kind in ("text", "input_text", "output_text") for kind in kinds)


def _call(given: Any) -> dict[str, Any]:
    function = _function(given, "tool call")
    arguments: Any = next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), {})
    arguments = parsed(arguments, "tool call's arguments", dict)
    return {"id": given.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(given: Any, name: str) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f'a {name} needs a "name", unlike {given!s:.60}')
    return function


def tools_of(value: Any) -> list[dict[str, Any]]:
    tools = [parsed(each, "tools", dict) for each in parsed(value, "tools", list)]
    return [each if _function(each, "tool") is not each else {"type": "function", "function": each} for each in tools]


def link_calls(messages: list[Message]) -> None:
    """Give each tool call an id, and each result that id and the tool's name. Some templates need them."""
    waiting: dict[str, str] = {}
    for number, each in enumerate(messages):
        if "tool_calls" in each and each["role"] == "assistant":
            for position, call in enumerate(each["tool_calls"]):
                call["id"] = call["id"] or f"{number:06}{position:03}"
            waiting = {call["id"]: call["function"]["name"] for call in each["tool_calls"]}
        elif each["role"] == "tool" and waiting:
            name = waiting.pop(each.setdefault("tool_call_id", next(iter(waiting))), None)
            if name:
                each.setdefault("name", name)
