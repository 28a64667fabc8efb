from tests.support.families.idefics3 import Idefics3


class SmolVLM(Idefics3):
    processor = "SmolVLM"


TINY = SmolVLM("smolvlm", seed=7)
