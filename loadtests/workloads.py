"""Generates repeatable workloads, as lists of conversations."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from random import Random

# With its leading space, each word is four bytes long and one token in common tokenizers.
_VOCABULARY = (
    "the and for are but not you all any can had her was one our out day get has him his how man "
    "new now old see two way who boy did its let put say she too use air bad big box car cat cup"
)
_WORDS = [f" {word}" for word in _VOCABULARY.split()]


@lru_cache(maxsize=1 << 14)
def text(name: object, tokens: int) -> str:
    return "".join(Random(str(name)).choices(_WORDS, k=tokens))


@dataclass(frozen=True)
class Message:
    """A chat message. Its text is generated when it is sent, since a trace may not fit in RAM."""

    role: str
    # Each piece of the message is a pair: a seed for its generated text, and its length in tokens.
    pieces: tuple[tuple[object, int], ...]

    @classmethod
    def of(cls, role: str, name: object, tokens: int) -> "Message":
        return cls(role, ((name, tokens),))

    def render(self) -> dict[str, str]:
        return {"role": self.role, "content": "".join(text(*piece) for piece in self.pieces)}


@dataclass(frozen=True)
class Call:
    # The seconds to wait after the previous reply, or after the run's start for a first turn.
    delay: float
    messages: tuple[Message, ...]
    max_tokens: int
    model: str | None = None
    # Whether the call is a row of a batch job, for which nobody waits.
    is_batch: bool = False

    def body(self) -> dict[str, object]:
        messages = [message.render() for message in self.messages]
        return {"messages": messages, "max_tokens": self.max_tokens, "ignore_eos": True}


Conversation = list[Call]


@dataclass(frozen=True)
class Shape:
    """The size and pace of a workload."""

    # New conversations start during this many seconds.
    seconds: float = 120
    # The workload's own arrival rate is multiplied by this factor.
    rate: float = 1.0
    seed: int = 0
    max_prompt_tokens: int = 130_000
    # This many requests are left out at the start of a trace.
    skip: int = 0
    # The `bursts` workload sends one burst to each of these models.
    models: tuple[str, ...] = ()


def arrivals(random: Random, per_second: float, start: float, end: float) -> Iterator[float]:
    while (start := start + random.expovariate(per_second)) < end:
        yield start


def _length(random: Random, median: int, spread: float, most: int) -> int:
    return min(most, math.ceil(median * random.lognormvariate(0, spread)))


def _dialogues(
    shape: Shape,
    per_second: float,
    system: int,
    question: int,
    answer: int,
    think: float,
    turns: int,
) -> list[Conversation]:
    random, conversations = Random(shape.seed), []
    for number, delay in enumerate(arrivals(random, per_second * shape.rate, 0, shape.seconds)):
        history, size = [Message.of("system", (shape.seed, "system"), system)], system
        conversation: Conversation = []
        for turn in range(random.randint(2, 2 * turns - 2)):
            asked = _length(random, question, 1.0, 10 * question)
            answered = _length(random, answer, 0.5, 4 * answer)
            size += asked + answered
            if size > shape.max_prompt_tokens:
                break
            history.append(Message.of("user", (shape.seed, number, turn), asked))
            conversation.append(Call(delay, tuple(history), answered))
            history.append(Message.of("assistant", (shape.seed, number, turn, "reply"), answered))
            delay = think * (0.25 + random.expovariate(1 / 0.75))
        conversations.append(conversation)
    return conversations


def chat(shape: Shape) -> list[Conversation]:
    """Simulate people who paste text into a chat and take time to read each answer."""
    return _dialogues(shape, 3.5, system=200, question=900, answer=200, think=10, turns=6)


def agents(shape: Shape) -> list[Conversation]:
    """Simulate agents that share a long system prompt and soon return with a tool's output."""
    return _dialogues(shape, 1.2, system=8000, question=1200, answer=100, think=3, turns=10)


def busy_agents(shape: Shape) -> list[Conversation]:
    """Simulate agents that start close together and hardly pause, so they outgrow the KV cache."""
    start = replace(shape, seconds=shape.seconds / 4)
    return _dialogues(start, 7, system=5000, question=1200, answer=120, think=0.5, turns=12)


def light_chat(shape: Shape) -> list[Conversation]:
    """Simulate so few people that the engines are mostly idle."""
    return _dialogues(shape, 0.8, system=200, question=900, answer=200, think=10, turns=4)


def chat_and_batch(shape: Shape) -> list[Conversation]:
    """Simulate the people of `light_chat`, beside a batch job that could fill the engines alone."""
    random = Random(f"{shape.seed} batch")
    # Each lane sends its next row as soon as the previous one is answered.
    lanes: list[Conversation] = [[] for _ in range(math.ceil(384 * shape.rate))]
    for row in range(math.ceil(25 * shape.seconds * shape.rate)):
        tokens = _length(random, 2500, 0.6, shape.max_prompt_tokens)
        prompt = Message.of("user", (shape.seed, "row", row), tokens)
        call = Call(0, (prompt,), _length(random, 200, 0.5, 800), is_batch=True)
        lanes[row % len(lanes)].append(call)
    return light_chat(shape) + [lane for lane in lanes if lane]


def documents(shape: Shape) -> list[Conversation]:
    """Simulate single questions about a set of documents, a few of which are popular."""
    random = Random(shape.seed)
    sizes = [
        _length(random, 12_000, 0.9, max(1, shape.max_prompt_tokens - 600)) for _ in range(400)
    ]
    popularity = [1 / (rank + 5) for rank in range(len(sizes))]
    conversations = []
    for number, at in enumerate(arrivals(random, 6 * shape.rate, 0, shape.seconds)):
        [chosen] = random.choices(range(len(sizes)), popularity)
        pieces = ((shape.seed, "document", chosen), sizes[chosen]), ((shape.seed, number), 60)
        conversations.append([Call(at, (Message("user", pieces),), _length(random, 120, 0.5, 500))])
    return conversations


def bursts(shape: Shape, answer: int = 512) -> list[Conversation]:
    """Send each model in turn a burst of unrelated requests, followed by an equally long pause."""
    models = shape.models or (None, None)
    random, slot = Random(shape.seed), shape.seconds / len(models)
    return [
        [Call(at, (Message.of("user", (shape.seed, at), 1024),), answer, model)]
        for number, model in enumerate(models)
        for at in arrivals(random, 20 * shape.rate, number * slot, (number + 0.5) * slot)
    ]


WORKLOADS: dict[str, Callable[[Shape], list[Conversation]]] = {
    "chat": chat,
    "agents": agents,
    "busy-agents": busy_agents,
    "light-chat": light_chat,
    "chat-and-batch": chat_and_batch,
    "documents": documents,
    "bursts": bursts,
}
