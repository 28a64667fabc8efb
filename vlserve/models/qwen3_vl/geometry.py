from msgspec.structs import replace

from vlserve.models.qwen2_vl.geometry import QwenGeometry
from vlserve.multimodal.layout import Budget, Layout
from vlserve.types import Grid


class Qwen3Geometry(QwenGeometry):
    """Each group of frames is a span of its own, after its time."""

    def video_tokens(self, budget: Budget) -> int:
        return budget.video

    def frames_in_size(self, frames: int) -> int:
        return frames

    def timed(self, layout: Layout, times: list[float], rate: float) -> Layout:
        group, grid = self.group, layout.grid
        middles = [(times[i] + times[i + group - 1]) / 2 for i in range(0, len(times), group)]
        text = "".join(f"<{time:.1f} seconds>{layout.text}" for time in middles)
        return replace(layout, text=text, spans=grid.t, grid=Grid(1, grid.h, grid.w))
