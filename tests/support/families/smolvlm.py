from tests.support.families.idefics3 import Idefics3
from vlserve.types import Grid


class SmolVLM(Idefics3):
    takes = ("image", "video")
    processor = "SmolVLM"

    def add_video(self, maker, pairs, height, width):
        for _ in range(pairs):
            maker.text(3).span(Grid(1, 4, 4), 1)


TINY = SmolVLM("smolvlm", seed=7)
