"""Decides what each field of a row means, and makes a text or a chat of it."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from . import chats
from .chats import Chat, Message, text_of

PROMPTS = ("prompt", "instruction", "question", "query", "input")
CONTEXTS = ("input", "context")  # they follow the prompt
_CLASSES = ("label", "category", "intent")
ANSWERS = ("answer", "response", "completion", "output", "reply", "target", *_CLASSES)
CHATS = ("messages", "conversations", "conversation")
SYSTEMS = ("system", "system_prompt", "system_message")
_LISTS = ("history", "tools", "functions", "documents")
CHOOSE = "Set recipe.prompt_column and recipe.answer_column to names, or to numbers from 0 if there is no header"
# What changes a row's meaning, and can't be used.
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_PART_OF_THE_QUESTION = ("choices", "options", "passage")


def fold(name: object) -> str:
    return str(name).strip().casefold()


class Columns(NamedTuple):
    """Those that the user has named."""

    prompt: str | None = None
    answer: str | None = None

    def prompts(self, is_table: bool) -> tuple[str, ...]:
        """List the names that a prompt may have. In JSON, "text" is a whole text whatever stands beside it."""
        names = (self.prompt,) if self.prompt else (*PROMPTS, "text") if is_table or self.answer else PROMPTS
        return tuple(name for name in names if name != self.answer)

    def answers(self) -> tuple[str, ...]:
        return (self.answer,) if self.answer else tuple(name for name in ANSWERS if name != self.prompt)

    def are_among(self, header: Collection[str]) -> bool:
        has_prompt, has_answer = (any(name in header for name in each) for each in (self.prompts(True), self.answers()))
        return (has_prompt and has_answer) or any(name in header for name in (self.answer, "text", *CHATS))


class Fields:
    """The fields of one file. It notes those that are used, so that the log can name the others."""

    def __init__(self, rows: Iterable[dict[str, Any]], columns: Columns, is_table: bool) -> None:
        self.columns = columns
        self.prompts = columns.prompts(is_table)
        shapes = {tuple(row) for row in rows}
        self.unused = {name for shape in shapes for name in shape}
        self.uses: set[str] = set()
        # A column that stands beside a better one anywhere is no answer, even in a row where the better one is empty.
        beaten = {name for shape in shapes for name in [each for each in columns.answers() if each in shape][1:]}
        self.answers = [name for name in columns.answers() if name in self.unused - beaten]

    def read(self, row: dict[str, Any]) -> str | Chat | None:
        """Give the row's text or chat, or None if it has nothing to train on."""
        filled = {name: value for name, value in row.items() if not _is_empty(value)}
        if (name := _first(_MEDIA, filled)) and "text" not in filled:
            self._refuse(f"it has {name!r}, and the recipe trains on text alone")
        if "weight" in filled and not any(self.columns):
            if fold(weight := self._take(filled, "weight")) not in chats.WEIGHTS:
                self._refuse(f"its weight is {weight!r}, and a row's can only be 1 or 0")
            if not chats.has_loss(weight, "weight"):
                return None
        prompt, answer = _first(self.prompts, filled), _first(self.answers, filled)
        if not any(self.columns) and (name := _first(CHATS, filled)):
            self.uses.add(f"the chats are {name!r}")
            messages = chats.messages_of(self._take(filled, name), name)
            is_about_it = answer in _CLASSES and any(map(chats.is_answer, messages))
            if answer and messages and messages[-1]["role"] == "user" and not is_about_it:
                self.uses.add(f"their last answers are {answer!r}")
                messages += self._answer(filled, answer)
            return self._chat(filled, messages)
        if prompt and answer:
            if name := _first(_PART_OF_THE_QUESTION, filled):
                self._refuse(f"its {name!r} would be left out. Write that into the prompt")
            if answer == "completion" and fold(filled.get("label")) in ("false", "0", "0.0"):
                self._refuse("its label marks the completion as a bad one. Take such rows out")
            self.uses.add(f"the prompts are {prompt!r} and the answers are {answer!r}")
            question, reply = self._prompt(filled, prompt), self._answer(filled, answer)
            return self._chat(filled, reply if reply[0]["role"] in ("system", "user") else question + reply)
        if _first(self.prompts, row) and _first(self.columns.answers(), row):
            return None
        if name := _first([] if self.columns.prompt else [self.columns.answer or "text"], row):
            self.uses.add(f"the loss is taken on all of {name!r}")
            return text_of(self._take(row, name)) or None
        if filled and not _first(CHATS, row) and not (self.answers and _first(self.prompts, row)):
            raise ValueError(f"found no text, messages, or prompt and answer among {list(row)}. {CHOOSE}")
        return None

    def _take(self, row: dict[str, Any], name: str) -> Any:
        self.unused.discard(name)
        return row[name]

    def _refuse(self, problem: str) -> None:
        """Refuse a row that may mean something else than is read, unless the user has said what to read."""
        if not any(self.columns):
            raise ValueError(f"{problem}. To go on without that: {CHOOSE}")

    def _prompt(self, row: dict[str, Any], name: str) -> list[Message]:
        if _is_messages(row[name]):  # the answers among them are a part of the prompt
            messages = chats.messages_of(self._take(row, name), name)
            return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]
        parts = [text_of(self._take(row, name))]
        for other in dict.fromkeys((*(() if self.columns.prompt else PROMPTS), *CONTEXTS)):
            if other in row and other not in (name, self.columns.answer):
                text = text_of(self._take(row, other))
                parts += [text] if other in CONTEXTS or text not in parts[0] else []
        return [{"role": "user", "content": "\n\n".join(parts)}]

    def _answer(self, row: dict[str, Any], name: str) -> list[Message]:
        if _is_messages(row[name]):
            return chats.messages_of(self._take(row, name), name)
        further = {"tool_calls": self._take(row, "tool_calls")} if "tool_calls" in row and name != "tool_calls" else {}
        thought = _first(() if any(self.columns) or "</think>" in str(row[name]) else chats.REASONING, row)
        if thought and isinstance(row[thought], str) and len(row[thought].split()) > 1:  # and no switch, such as "on"
            further[thought] = self._take(row, thought)
        return [chats.message({"role": "assistant", "content": self._take(row, name), **further})]

    def _chat(self, row: dict[str, Any], messages: list[Message]) -> Chat | None:
        if any(self.columns):  # then a column with one of these names and plain words in it is something else
            plain = [name for name in _LISTS if isinstance(row.get(name), str) and row[name].lstrip()[0] not in "[{"]
            row = {name: value for name, value in row.items() if name not in plain}
        systems = [text_of(self._take(row, name)) for name in SYSTEMS if name in row and name not in self.columns]
        if systems and messages and messages[0]["role"] == "system":
            systems.append(messages.pop(0)["content"])
        if "history" in row and "history" not in self.columns:
            start = int(bool(messages) and messages[0]["role"] == "system")
            messages[start:start] = chats.messages_of(self._take(row, "history"), "history")
        if systems:
            messages.insert(0, {"role": "system", "content": "\n\n".join(filter(None, dict.fromkeys(systems)))})
        options = {}
        if "chat_template_kwargs" in row:
            options = chats.parsed(self._take(row, "chat_template_kwargs"), "chat_template_kwargs", dict)
        if (name := _first(("tools", "functions"), row)) and (tools := chats.tools_of(self._take(row, name))):
            options["tools"] = tools
        if "documents" in row:
            options["documents"] = chats.parsed(self._take(row, "documents"), "documents", list)
        chats.link_calls(messages)
        last = max((number for number, each in enumerate(messages) if chats.is_answer(each)), default=0)
        if odd := {each["role"] for each in messages[last:]} - {"system", "user", "assistant", "tool"}:
            raise ValueError(f'it has the role {min(odd)!r} and no answer after it. Give answers the role "assistant"')
        has_prompt = any(each["content"] for each in messages if each["role"] != "assistant")
        return Chat(messages, options) if last and has_prompt else None


def _first(names: Iterable[str], row: dict[str, Any]) -> str | None:
    return next(filter(row.__contains__, names), None)


def _is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value != value or value in ([], {})


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[0], dict) and not value[0].keys().isdisjoint(("role", "from"))
