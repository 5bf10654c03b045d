"""Finds stop strings in streamed text, those that spell special tokens included."""

import re
from collections.abc import Collection, Mapping, Sequence

PRIVATE_USE = 0x100000  # the first character of Unicode's last private-use plane


class StopMatcher:
    """Passes text on, holding back an ending that may yet grow into one of the `stops`."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""

    def feed(self, text: str, last: bool = False) -> tuple[str, str | None]:
        """The text that is safe to release and, if a stop string is found, all from it on."""
        text, self._held = self._held + text, ""
        if not self._stops:
            return text, None
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            return text[: min(found)], text[min(found) :]
        if last:
            return text, None
        safe = next(i for i in range(len(text) + 1) if self._could_begin(text[i:]))
        self._held = text[safe:]
        return text[:safe], None

    def _could_begin(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


class StopStrings:
    """A hidden token adds no text for a stop string to match. So each one that a stop string spells
    is matched as one private-use character, which is removed before the text is sent."""

    def __init__(
        self, stops: Sequence[str], added: Mapping[str, int], hidden: Collection[int]
    ) -> None:
        """`added` maps the text of each added token to its id."""
        together = "\0".join(stops)
        spelled = [text for text, token in added.items() if token in hidden and text in together]
        spelled.sort(key=len, reverse=True)
        characters = {text: chr(PRIVATE_USE + i) for i, text in enumerate(spelled)}
        pattern = re.compile("|".join(map(re.escape, spelled)) or "(?!)")
        rewritten = [pattern.sub(lambda found: characters[found[0]], stop) for stop in stops]
        # The model may also spell a stop string out of ordinary tokens.
        self.strings = list(dict.fromkeys([*stops, *rewritten]))
        self._asked = dict(zip([*rewritten, *stops], [*stops, *stops], strict=True))
        self.placeholders = {added[text]: each.encode() for text, each in characters.items()}
        self._removal = dict.fromkeys(map(ord, characters.values()))

    def without_placeholders(self, text: str) -> str:
        return text.translate(self._removal)

    def named(self, found: str) -> str:
        """The request's stop string that `found` begins with."""
        return self._asked[next(filter(found.startswith, self.strings))]
