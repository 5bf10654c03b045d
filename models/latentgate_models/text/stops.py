"""Stop strings that spell special tokens, such as `<|im_start|>` or `\\n<|user|>`."""

import re
from collections.abc import Collection, Mapping, Sequence

PRIVATE_USE = 0x100000  # the first character of Unicode's last private-use plane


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
        self.placeholders = {added[text]: each.encode() for text, each in characters.items()}
        self._removal = dict.fromkeys(map(ord, characters.values()))

    def without_placeholders(self, text: str) -> str:
        return text.translate(self._removal)
