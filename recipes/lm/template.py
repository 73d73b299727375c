"""Writes a chat out with the model's template, by one rule.

The text before an answer is the prompt that generation would be given. The answer is whole, and is followed by a token
at which generation stops. Templates write a finished chat in other ways than that: they move the system message, drop
reasoning, or end a turn with nothing. So each prompt is rendered as a prompt, and only the answer is taken from the
finished chat. A template that can't keep the rule is a ValueError, to which the caller adds the row's place.
"""

import contextlib
import datetime
import functools
import itertools
import json
import os
import re
import zlib
from typing import Any, NamedTuple

from .chats import Chat, Message, is_answer, reasoning_fields

MARK = "Zq7mark"  # stands in for a text, to see where the template puts it
WINDOW = 8  # exchanges of a long chat that are rendered together
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_EMPTY_THOUGHT = re.compile(r"\s*(<think>)?\s*</think>\s*")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SWITCHES = ("enable_thinking", "thinking")  # by which templates let a model reason


class Turn(NamedTuple):
    prompt: str  # what it adds to the turns before it
    answer: str
    stop: int  # the token to predict after the answer, whatever the next prompt has in that place


class Dialect(NamedTuple):
    """The form in which a template takes tool calls."""

    has_short_ids: bool = False
    omits_empty_content: bool = False
    has_text_arguments: bool = False

    def of(self, message: Message) -> Message:
        if self.has_short_ids and "tool_call_id" in message:
            return message | {"tool_call_id": self._id(message["tool_call_id"])}
        if message["role"] != "assistant" or "tool_calls" not in message:
            return message
        message = message | {"tool_calls": [self._call(call) for call in message["tool_calls"]]}
        return message | {"content": None} if self.omits_empty_content and not message["content"] else message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        arguments = json.dumps(arguments, ensure_ascii=False) if self.has_text_arguments else arguments
        return call | {"id": self._id(call["id"]), "function": call["function"] | {"arguments": arguments}}

    def _id(self, given: str) -> str:
        is_kept = not self.has_short_ids or len(str(given)) == 9
        return given if is_kept else f"{zlib.crc32(str(given).encode()):09x}"


class Template:
    def __init__(self, tokenizer: Any, stops: list[int], options: dict[str, Any], day: str | None = None) -> None:
        """`options` go to the template, which takes `day` for today, so that a resumed run has the same samples."""
        self.tokenizer = tokenizer
        self.options = options
        self.stops = {tokenizer.convert_ids_to_tokens(stop): stop for stop in stops}
        self._any_stop = re.compile("|".join(map(re.escape, sorted(self.stops, key=len, reverse=True))))
        self.end_of_text = tokenizer.eos_token_id if tokenizer.eos_token_id in stops else stops[0]
        today = datetime.date.fromisoformat(day) if day else datetime.date.today()
        self._dated = functools.cache(lambda source: _TODAY.sub(lambda call: repr(today.strftime(call[2])), source))
        self._stop_before = functools.cache(self._find_stop_before)

    def render(self, messages: list[Message], options: dict[str, Any], is_prompt: bool = False) -> str:
        if any("tool_calls" in each for each in messages):
            messages = [self._dialect.of(each) for each in messages]
        return self._render(messages, options, is_prompt)

    def _render(self, messages: list[Message], options: dict[str, Any], is_prompt: bool = False) -> str:
        try:
            source = self._dated(self.tokenizer.get_chat_template(None, options.get("tools")))
            return self.tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, add_generation_prompt=is_prompt, **options
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the model's chat template refuses it: {error}") from None

    # ---- A chat ----

    def samples(self, chat: Chat) -> list[list[Turn]]:
        """Give one sample, and a further one wherever a prompt doesn't continue the turns before it."""
        options = self.options | chat.options
        return self._in_windows(chat.messages, options) or self._in_order(chat.messages, options)

    def _in_order(self, messages: list[Message], options: dict[str, Any]) -> list[list[Turn]]:
        samples: list[list[Turn]] = []
        text, checked = "", 0
        for number, message in enumerate(messages):
            if not (number and is_answer(message)):
                continue
            history = messages[:number]
            prompt = self.render(history, options, is_prompt=True)
            self._require_written(history, checked, options, prompt)
            answer, stop = self._answer(history, message, options, prompt)
            if not (samples and len(prompt) > len(text) and prompt.startswith(text)):
                samples.append([])
                text = ""
            samples[-1].append(Turn(prompt[len(text) :], answer, stop))
            text, checked = prompt + answer, number + 1
        return samples

    def _in_windows(self, messages: list[Message], options: dict[str, Any]) -> list[list[Turn]] | None:
        """Write a long chat in linear time, from windows that overlap by an exchange, if they add up to its prompt."""
        if len(messages) <= 4 * WINDOW:
            return None
        answers = [k for k, each in enumerate(messages) if k and is_answer(each)]
        starts = [k - 1 for k in answers if messages[k - 1]["role"] == "user"]
        if len(starts) <= WINDOW:
            return None
        system = [each for each in messages[:1] if each["role"] == "system"]
        turns: list[Turn] = []
        for first in range(0, len(starts) - 1, WINDOW):
            end = starts[first + WINDOW] + 2 if first + WINDOW < len(starts) - 1 else len(messages)
            samples = self._in_order(system + messages[starts[first] : end] if first else messages[:end], options)
            if len(samples) > 1:
                return None
            turns += samples[0][bool(first) :]
        return [turns] if last_prompt(turns) == self.render(messages[: answers[-1]], options, is_prompt=True) else None

    def _require_written(self, history: list[Message], start: int, options: dict[str, Any], prompt: str) -> None:
        """Refuse a template that leaves the tools, the documents, or a message from `start` on out of the prompt."""
        for name in ("tools", "documents"):
            if name in options and not start:
                with contextlib.suppress(ValueError):
                    prompt = "" if prompt == self.render(history, options | {name: None}, is_prompt=True) else prompt
                if not prompt:
                    raise ValueError(f"the model's chat template leaves its {name} out. {_OTHER_MODEL}")
        for number, message in enumerate(history[start:], start):
            if isinstance(message.get("functions"), str) and message["functions"] not in prompt:  # OLMo's form
                raise ValueError(f"the model's chat template leaves its functions out. {_OTHER_MODEL}")
            if message["role"] != "assistant" and message["content"].strip() not in prompt:  # it may be escaped
                marked = [*history[:number], message | {"content": MARK}, *history[number + 1 :]]
                if MARK not in self.render(marked, options, is_prompt=True):
                    role = message["role"]
                    raise ValueError(f"the model's chat template leaves its {role} message out. {_OTHER_MODEL}")

    # ---- An answer ----

    def _answer(self, history: list[Message], given: Message, options: dict[str, Any], prompt: str) -> tuple[str, int]:
        message, thought = _with_reasoning_apart(given, prompt)
        text = self._continuation(history, message, options, prompt)
        if thought and not _has_reasoning(text, message):
            text = self._with_thought(history, message, options, prompt, thought, text)
        if text is None:
            raise ValueError(
                f"the model's chat template writes its answer in a way that no prompt begins. {_OTHER_MODEL}"
            )
        if text.count("</think>") > 1 and (empty := _EMPTY_THOUGHT.match(message["content"])):  # it writes its own
            return self._answer(history, message | {"content": message["content"][empty.end() :]}, options, prompt)
        answer, stop = self._up_to_the_stop(text, message)
        content = self._unended(message["content"].rpartition("</think>")[2]).strip()
        if content not in answer and _squeezed(content) not in _squeezed(answer):
            raise ValueError(f"the model's chat template doesn't write its answer whole. {_OTHER_MODEL}")
        if not _has_calls(answer, message):
            raise ValueError(f"the model's chat template can't write its tool calls. {_OTHER_MODEL}")
        return answer, stop

    def _continuation(
        self, history: list[Message], message: Message, options: dict[str, Any], prompt: str
    ) -> str | None:
        """Give what a model must write after the prompt, for the answer to look as in a finished chat."""
        whole = self.render([*history, message], options)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        marked = [*history[:-1], history[-1] | {"content": MARK}]
        _, in_prompt, opening = self.render(marked, options, is_prompt=True).rpartition(MARK)
        _, in_whole, turn = self.render([*marked, message], options).partition(MARK)
        if not (in_prompt and in_whole):
            return None
        if (rest := _after(opening, turn)) is not None:
            return rest
        if thought := _OPEN_THOUGHT.search(opening):
            rest = _after(opening[: thought.start()], turn)
            return rest if rest is None or "</think>" in rest else f"\n</think>\n\n{rest.lstrip()}"
        # The prompt closes an empty thought, which the finished chat doesn't have.
        shared = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([opening, turn]))  # noqa: RUF071
        return None if "reasoning_content" in message else turn[len(shared) :]

    def _with_thought(
        self,
        history: list[Message],
        message: Message,
        options: dict[str, Any],
        prompt: str,
        thought: str,
        text: str | None,
    ) -> str:
        """Put back the reasoning that the template has dropped, unless its prompt rules reasoning out."""
        if text is not None and _OPEN_THOUGHT.search(prompt):
            empty = _EMPTY_THOUGHT.match(text)
            return thought.lstrip().removeprefix("<think>").lstrip("\n") + text[empty.end() if empty else 0 :]
        for switch in _SWITCHES:
            switched = options | {switch: True}
            other = self.render(history, switched, is_prompt=True)
            if _OPEN_THOUGHT.search(other) or _has_reasoning(
                self._continuation(history, message, switched, other), message
            ):
                raise ValueError(
                    "its answer has reasoning, which the model's prompt turns off. Set "
                    f"recipe.chat_template_kwargs={{{switch}:true}}, and give generation that option too"
                )
        if text is None or prompt.rstrip().endswith("</think>") or _EMPTY_THOUGHT.match(text):
            raise ValueError(f"the model's chat template has no place for its reasoning. {_OTHER_MODEL}")
        start = len(text) - len(text.lstrip(" "))
        return text[:start] + thought + text[start:]

    def _up_to_the_stop(self, text: str, message: Message) -> tuple[str, int]:
        """Cut the answer at the template's stop token, or add one. Such a token within the user's text is text."""
        said = f"{message.get('reasoning_content')} {message.get('tool_calls')} {self._unended(message['content'])}"
        stop = next(itertools.islice(self._any_stop.finditer(text), len(self._any_stop.findall(said)), None), None)
        if stop is None:
            return text.rstrip(), self._stop_before("tool" if "tool_calls" in message else "user")
        return text[: stop.start()], self.stops[stop[0]]

    def _unended(self, content: str) -> str:
        """Take off the stop tokens with which the user has ended an answer."""
        while ending := next(filter(content.rstrip().endswith, self.stops), None):
            content = content.rstrip().removesuffix(ending)
        return content

    # ---- What the template does with any chat ----

    def further_stop(self) -> list[int]:
        """Give the special token that ends the template's answers, if a base model doesn't stop at it yet."""
        with contextlib.suppress(ValueError):
            ending = self._render([_USER, {"role": "assistant", "content": MARK}], self.options).partition(MARK)[2]
            if ending.strip() in self.tokenizer.get_added_vocab().keys() - self.stops.keys():
                return [self.tokenizer.convert_tokens_to_ids(ending.strip())]
        return []

    def _find_stop_before(self, role: str) -> int:
        """Choose a stop token where the template ends an answer with none. GLM's begins the next message with one."""
        messages = [_USER, {"role": "assistant", "content": MARK}, {"role": role, "content": "b"}]
        with contextlib.suppress(ValueError):
            if found := self._any_stop.search(self._render(messages, self.options).partition(MARK)[2]):
                return self.stops[found[0]]
        return self.end_of_text

    @functools.cached_property
    def _dialect(self) -> Dialect:
        """Find the first form in which a tool call has its arguments, neither quoted nor in Python's repr."""
        call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": {"key": MARK}}}
        tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}]
        for dialect in itertools.starmap(Dialect, itertools.product((False, True), repeat=3)):
            answer = dialect.of({"role": "assistant", "content": "", "tool_calls": [call]})
            with contextlib.suppress(ValueError):
                text = self._render([_USER, answer], self.options | {"tools": tools})
                if MARK in text and repr({"key": MARK}) not in text and '\\"key' not in text:
                    return dialect
        raise ValueError(f"the model's chat template can't write its tool call. {_OTHER_MODEL}")


_USER = {"role": "user", "content": "a"}
_OTHER_MODEL = "Change the row, or take a model whose template can write it"


def last_prompt(turns: list[Turn]) -> str:
    return "".join(turn.prompt + turn.answer for turn in turns[:-1]) + turns[-1].prompt


def _with_reasoning_apart(message: Message, prompt: str) -> tuple[Message, str]:
    """Give the message with its reasoning in a field, as templates take it, and that reasoning in <think> tags."""
    if "reasoning_content" in message:
        return message, f"<think>\n{message['reasoning_content'].strip()}\n</think>\n\n"
    before, tag, after = message["content"].partition("</think>")
    reasoning = before.strip().removeprefix("<think>").strip()
    if not (tag and reasoning and (before.lstrip().startswith("<think>") or _OPEN_THOUGHT.search(prompt))):
        return message, ""
    content = after.lstrip("\n")
    return message | {"content": content, **reasoning_fields(reasoning)}, message["content"].removesuffix(content)


def _has_reasoning(text: str | None, message: Message) -> bool:
    reasoning = message["reasoning_content"].strip()
    return text is not None and text.count(reasoning) > message["content"].count(reasoning)


def _has_calls(text: str, message: Message) -> bool:
    """Tell whether each call's name and keys are there, and the values that no template would spell in another way."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    names = [function["name"] for function in functions]
    arguments = [each for function in functions for each in function["arguments"].items()]
    words = [
        each for pair in arguments for each in pair if isinstance(each, str) and re.fullmatch(r"[\w-]+", each, re.A)
    ]
    words += [message["function_calls"]] if isinstance(message.get("function_calls"), str) else []  # OLMo's form
    return all(word in text for word in words) and all(text.count(name) >= names.count(name) for name in names)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _after(start: str, text: str) -> str | None:
    """Give the rest of a text that begins with `start`, whatever white space either has."""
    found = re.match(
        r"\s*".join(["", *map(re.escape, _squeezed(start))]) + (r"\s*" if start[-1:].isspace() else ""), text
    )
    return found and text[found.end() :]
