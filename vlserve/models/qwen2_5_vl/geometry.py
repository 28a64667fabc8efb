from msgspec.structs import replace

from vlserve.models.qwen2_vl.geometry import QwenGeometry
from vlserve.multimodal.layout import Layout


class Qwen25Geometry(QwenGeometry):
    def timed(self, layout: Layout, times: list[float], rate: float) -> Layout:
        per_second = self.checkpoint.config["vision_config"]["tokens_per_second"]
        return replace(layout, time_step=per_second * self.group / rate)
