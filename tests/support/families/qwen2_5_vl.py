from tests.support.families.base import HIDDEN
from tests.support.families.qwen2_vl import Qwen2VL


class Qwen25VL(Qwen2VL):
    tied = True
    vision = {"hidden_size": 80, "intermediate_size": 108, "out_hidden_size": HIDDEN}
    vision |= {"patch_size": 14, "window_size": 112, "fullatt_block_indexes": [1]}
    vision |= {"tokens_per_second": 2}
    layer_norm = False
    mlp_names = ("gate_proj", "up_proj", "down_proj")
    time_step = 2.5

    def video_inputs(self, grids):
        seconds = self.time_step / self.vision["tokens_per_second"]
        return {"video_grid_thw": grids, "second_per_grid_ts": [seconds] * len(grids)}


TINY = Qwen25VL("qwen2_5_vl", seed=5)
