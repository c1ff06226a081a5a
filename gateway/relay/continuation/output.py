"""The part of an answer that a client has received, and where a second worker can resume it.

The client's text may end inside a token. With stop strings, vLLM holds back the last characters in
case they begin one, but sends their tokens' counts and logprobs at once. A token that is only the
first bytes of a character has no text yet.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

# A stream whose stop strings are longer in total is not continued, since searching would be slow.
MAX_STOP_CHARS = 4096
# Held-back text is recovered from the logprobs only if this many characters before it match.
_OVERLAP_CHARS = 8


class Step(NamedTuple):
    """How far the answer had got after one streamed event."""

    # The client had this many characters after the event.
    chars: int
    # The worker had generated this many tokens by then, if the API says so.
    tokens: int | None
    # The event carried the logprobs of these tokens.
    scored: Sequence[str]


class Boundary(NamedTuple):
    """The end of the last whole token in a text."""

    chars: int
    tokens: int | None
    # The client has already been sent the logprobs of these tokens after the boundary.
    scored_later: list[str]


@dataclass(frozen=True, slots=True)
class Output:
    text: str = ""
    reasoning: str = ""
    # Only the latest steps are kept, enough to reach back past the longest stop string.
    steps: Sequence[Step] = ()
    text_events: int = 0
    # The stream was ending, so vLLM had sent the characters that it holds back for stop strings.
    is_flushed: bool = False

    def to_resume(self, held_chars: int) -> str:
        """Return the text from which the second worker should go on."""
        if text := self._with_held_back(held_chars):
            return text
        # A lone space is usually the start of the next word's token, and no model has learnt to
        # go on from the middle of a token. So the second worker writes that space again.
        if self.text[-2:].strip() and self.text.endswith(" "):
            shorter = self.text[:-1]
            if (boundary := self.boundary(shorter, held_chars)) and boundary.chars == len(shorter):
                return shorter
        return self.text

    def boundary(self, text: str, held_chars: int) -> Boundary | None:
        """Find the end of the last whole token in `text`, the output as the new prompt has it."""
        best = None
        for index, step in enumerate(self.steps):
            is_whole = self.is_flushed and step.chars == len(self.text)
            chars = step.chars + (0 if is_whole else held_chars)
            # A step that adds no character holds only part of one, so the step before it is kept.
            if step.chars and chars <= len(text) and not (best and best[1] >= chars):
                best = index, chars
        if not best:
            return None
        index, chars = best
        return Boundary(chars, self.steps[index].tokens, self.scored(self.steps[index + 1 :]))

    @staticmethod
    def scored(steps: Sequence[Step]) -> list[str]:
        return list(chain.from_iterable(step.scored for step in steps))

    def _with_held_back(self, held_chars: int) -> str | None:
        """Return the text plus what vLLM held back for stop strings, if the logprobs show it."""
        if self.is_flushed or not (held_chars and self.text):
            return None
        last = [step.chars for step in self.steps].index(len(self.text))
        spelt = "".join(self.scored(self.steps[: last + 1]))
        sent, held = spelt[:-held_chars][-_OVERLAP_CHARS:], spelt[-held_chars:]
        is_spelt = sent and self.text.endswith(sent) and "\ufffd" not in held
        return self.text + held if is_spelt else None
