"""Turns texts and chats into samples. A sample is an array of two rows: its tokens, and the label of each place."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from trainkit import InputError, SharedDataset
from trainkit_recipes import Reading, Record

from .chats import Chat, is_answer
from .encoder import BATCH, Encoder, Part, parts_of
from .template import Template, Turn, last_prompt

IGNORED = -100  # the label of a token that is only read, as torch's cross_entropy takes it
DEFAULT_LIMIT = 1024


class Written(NamedTuple):
    """A row, ready for the tokenizer."""

    record: Record
    samples: list[list[Turn]]  # of a chat
    parts: list[Part]


class Tokens:
    def __init__(self, template: Template, max_tokens: int | None) -> None:
        """Only a `max_tokens` that the user has set may cut a chat off."""
        self.template = template
        self.tokenizer = template.tokenizer
        self.encode = Encoder(self.tokenizer)
        self.may_cut = max_tokens is not None
        self.limit = min(max_tokens or DEFAULT_LIMIT, self.tokenizer.model_max_length)
        self._stops = set(template.stops.values())
        first = self.tokenizer("a", add_special_tokens=False)["input_ids"][0]
        self._start = list(itertools.takewhile(first.__ne__, self.tokenizer("a")["input_ids"]))  # of every text

    def tokenize(self, reading: Reading) -> Reading:
        """Make a record of each sample, whose cost is its length. A row's samples stay in one split."""
        too_long: list[tuple[int, str]] = []

        def records(rows: list[Record]) -> Iterator[Record]:
            for row, samples in self.samples_of(rows):
                identity, longest = identity_of(row.data), max(each.shape[1] for each in samples)
                if (highest := max(each.max() for each in samples)) >= self.tokenizer.embedded:
                    raise InputError(
                        f"{row.name}: its token {self.tokenizer.decode([highest])!r} is number {highest}, and the "
                        f"model's embedding has {self.tokenizer.embedded} rows. Call "
                        "model.resize_token_embeddings(len(tokenizer)), and save the model again."
                    )
                if longest > self.limit:
                    too_long.append((longest, row.name))
                    samples = self.cut_off(samples)
                    fate = "cut off after" if samples else "dropped for having no answer in their first"
                    reading.dropped[f"chats {fate} {self.limit} tokens (recipe.max_tokens)"] += 1
                yield from (Record("", [], each.shape[1], each, identity) for each in samples)

        reading.train = list(records(reading.train))
        reading.val = reading.val and list(records(reading.val))
        if too_long and not self.may_cut:
            raise InputError(self._how_to_keep(too_long))
        if not reading.train:
            raise InputError(f"no sample has a text, or an answer within {self.limit} tokens. See recipe.max_tokens.")
        reading.notes.append(f"The loss is taken on the «marked» tokens: {self.shown(reading.train[0].data)}")
        return reading

    def cut_off(self, samples: list[np.ndarray]) -> list[np.ndarray]:
        return [each[:, : self.limit].copy() for each in samples if (each[1, : self.limit] != IGNORED).any()]

    def _how_to_keep(self, too_long: list[tuple[int, str]]) -> str:
        (longest, where), most = max(too_long), self.tokenizer.model_max_length
        problem = f"{where}: this chat has {longest} tokens. Chats with over {self.limit}: {len(too_long)}."
        if longest > most:
            return f"{problem} The model takes {most}. Shorten them, or set recipe.max_tokens={most} to cut them off."
        return f"{problem} Set recipe.max_tokens={longest} to keep them whole. A lower value cuts them off."

    def shown(self, sample: np.ndarray) -> str:
        spans = []
        for is_labelled, pairs in itertools.groupby(sample.T.tolist(), lambda pair: pair[1] != IGNORED):
            text = self.tokenizer.decode([pair[is_labelled] for pair in pairs])
            text = text if len(text) <= 400 else f"{text[:200]} [...] {text[-200:]}"
            spans.append(f"«{text}»" if is_labelled else text)
        line = "".join(spans[:6]) + " [...]" * (len(spans) > 6)
        return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)

    def samples_of(self, rows: list[Record]) -> Iterator[tuple[Record, list[np.ndarray]]]:
        """Give each row's samples. The tokenizer works on one batch of rows while the template writes the next."""
        with ThreadPoolExecutor(1) as thread:
            begun = (
                (batch, thread.submit(self.encode, [part for each in batch for part in each.parts]))
                for batch in self._batches(rows)
            )
            for (batch, encoding), _ in itertools.pairwise(itertools.chain(begun, [None])):  # type: ignore[misc]
                while not wait([encoding], 0.1).done:
                    SharedDataset.keep_waiting()
                tokens = iter(encoding.result())
                for record, samples, parts in batch:
                    if samples:
                        yield record, [each for turns in samples for each in self._of_turns(turns, tokens)]
                    else:
                        yield record, self._pieces(record.data, list(itertools.islice(tokens, len(parts))))

    def _batches(self, rows: list[Record]) -> Iterator[list[Written]]:
        batch, size = [], 0
        for number, row in enumerate(rows, 1):
            SharedDataset.keep_waiting()
            batch.append(self._written(row))
            size += sum(len(text) for _, text in batch[-1].parts)
            if size >= BATCH or number == len(rows):
                yield batch
                batch, size = [], 0

    def _written(self, row: Record) -> Written:
        try:
            if isinstance(row.data, str):
                written = Written(row, [], parts_of(row.data))
            else:
                samples = self.template.samples(self._within_reach(row.data))
                written = Written(row, samples, [part for turns in samples for part in _parts(turns)])
            for _, text in written.parts:
                text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{row.name}: it holds {error.object[error.start]!a}, which is half a character."
            ) from None
        except ValueError as error:
            raise InputError(f"{row.name}: {str(error).rstrip('.')}.") from None
        return written

    def _within_reach(self, chat: Chat) -> Chat:
        """Leave out the end of a chat that will be cut off, which is slow to write. A word is at least one token."""
        words = 0
        for number, message in enumerate(chat.messages if self.may_cut else ()):
            if words > self.limit and is_answer(message):
                return chat._replace(messages=chat.messages[: number + 1])
            words += len(message["content"].split()) if message["role"] == "user" else 0
        return chat

    def _of_turns(self, turns: list[Turn], tokens: Iterator[np.ndarray]) -> list[np.ndarray]:
        """Give one sample, or one for each answer if a later prompt tokenises the earlier turns in another way."""
        parts = list(itertools.islice(tokens, 2 * len(turns)))
        parts[1::2] = map(self._as_text, parts[1::2])
        if len(turns) > 1 and not np.array_equal(next(tokens), np.concatenate(parts[:-1])):
            alone = [[turn._replace(prompt=last_prompt(turns[:end]))] for end, turn in enumerate(turns, 1)]
            return [each for one in alone for each in self._of_turns(one, iter(self.encode(_parts(one))))]
        sample = np.full((2, sum(map(len, parts)) + 1), IGNORED, np.int32)
        np.concatenate(parts, out=sample[0, :-1])
        end = 0
        for turn, prompt, answer in zip(turns, parts[::2], parts[1::2]):
            end += len(prompt) + len(answer)
            sample[1, end - len(answer) : end] = answer
            sample[1, end] = turn.stop
        sample[0, -1] = turns[-1].stop
        return [sample]

    def _as_text(self, answer: np.ndarray) -> np.ndarray:
        """Spell out a stop token that an answer quotes, such as HTML's </s>. Generation would end at it."""
        if self._stops.isdisjoint(answer.tolist()):
            return answer
        spelled = {
            stop: np.concatenate(self.encode([(self.tokenizer.eos_token, half) for half in (text[:1], text[1:])]))
            for text, stop in self.template.stops.items()
        }
        return np.concatenate([spelled.get(token, [token]) for token in answer.tolist()], dtype=np.int32)

    def _pieces(self, text: str, parts: list[np.ndarray]) -> list[np.ndarray]:
        """Cut a long text up. Each piece begins as a text does, and then repeats a token, so that all are predicted."""
        tokens, start = np.concatenate(parts), self._start
        bos, end = self.tokenizer.bos_token, self.template.end_of_text
        if bos and text.startswith(bos):
            tokens, start = tokens[1:], start or [self.tokenizer.bos_token_id]
        is_ended = len(tokens) > 0 and int(tokens[-1]) in self._stops and len(start) + len(tokens) > 1
        tokens = np.concatenate([start, tokens, [] if is_ended else [end]], dtype=np.int32, casting="unsafe")
        pieces: list[np.ndarray] = []
        position = max(1, len(start))  # of the next token to predict
        while position < len(tokens) or not pieces:
            read = np.r_[start, tokens[position - 1]][1 - self.limit :] if pieces else tokens[:position]
            labels = tokens[position : position + max(1, self.limit - len(read))]
            pieces.append(np.array([np.r_[read, labels], np.r_[[IGNORED] * len(read), labels]], np.int32))
            position += len(labels)
        return pieces


def _parts(turns: list[Turn]) -> list[Part]:
    """List each prompt and answer, and then the whole last prompt of several, which their tokens must add up to."""
    texts = [text for turn in turns for text in turn[:2]]
    parts = list(zip(["", *texts], texts))
    return parts if len(turns) == 1 else [*parts, ("", last_prompt(turns))]


def identity_of(data: str | Chat) -> bytes:
    """Hash a text's words, or what each message of a chat says. Runs store these, so the way must stay."""
    if isinstance(data, str):
        texts = [text for _, text in parts_of(data)]
    else:
        texts = [f"\0{each['role']}\0{each['content']}" for each in data.messages]
        texts += [json.dumps(call["function"], sort_keys=True) for each in data.messages for call in _calls(each)]
    digest = hashlib.sha256()
    for text in texts:
        digest.update("".join(text.split()).encode(errors="replace"))
    return digest.digest()


def _calls(message: dict) -> list[dict]:
    return message.get("tool_calls", []) if message["role"] == "assistant" else []
