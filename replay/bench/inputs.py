"""Text and images that no cache has seen."""

import random
from collections.abc import Iterator
from typing import Any

from PIL import Image

from replay.bench.pages import Page, pages
from replay.images import data_url, image_part

# Each is one token, after a space, in the common vocabularies: a count of words is one of tokens.
_WORDS = """
air animal answer apple area art baby back ball bank bed bird blood board boat body book box boy
bread bridge brother building car card case cat chair change child church city class cloud coast
color corner country course cup day desk doctor dog door dream earth edge egg end energy engine
eye face family farm father field figure film fire fish floor flower food foot forest friend fruit
game garden girl glass gold grass ground group hair hand head heart hill history home horse hour
house ice idea island job key king kitchen lake land law leaf letter life light line list machine
man map market meal metal milk mind money month moon morning mother mountain music name nature
night north number ocean office oil page paper park party people picture place plan plant point
power rain river road rock room salt sand school sea season ship shop sister sky snow song sound
south space spring star stone story street sugar summer sun table teacher town train tree valley
village voice wall water week wheel wind window winter woman wood word world year
"""
WORDS = _WORDS.split()


class Inputs:
    """Without a seed, a second run shares nothing with the first."""

    def __init__(self, seed: int | None = None) -> None:
        self._random = random.Random(seed)
        self._pages_seed = random.Random(seed).getrandbits(64)
        self._openings: set[tuple[str, ...]] = set()

    def words(self, count: int) -> str:
        """At least four words, of which the first four never open another text."""
        while (opening := tuple(self._random.choices(WORDS, k=4))) in self._openings:
            pass
        self._openings.add(opening)
        return " ".join([*opening, *self._random.choices(WORDS, k=max(count - 4, 0))])

    def pages(self) -> Iterator[Page]:
        """Each call gives the same pages, so that their scans can be compared with them."""
        return pages(self._pages_seed)

    def story(self) -> str:
        """A short prompt for a long answer."""
        return f"{self.words(4)}: write a long story."

    def image(self, size: tuple[int, int], detail: str = "auto") -> dict[str, Any]:
        """A content part: a JPEG of blurred colours, about a photo's weight, with no tile alike."""
        coarse = (size[0] // 16 + 2, size[1] // 16 + 2)
        noise = Image.frombytes("RGB", coarse, self._random.randbytes(3 * coarse[0] * coarse[1]))
        photo = noise.resize(size, Image.Resampling.BILINEAR)
        return image_part(data_url(photo, "JPEG", quality=85), detail)

    def image_question(self, size: tuple[int, int], detail: str = "auto") -> dict[str, Any]:
        """A user's message. Text comes first: servers agree best on how to lay that out."""
        text = {"type": "text", "text": f"{self.words(4)}: describe this image."}
        return {"role": "user", "content": [text, self.image(size, detail)]}
