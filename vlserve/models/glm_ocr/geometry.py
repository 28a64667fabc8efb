from vlserve.models.qwen2_vl.geometry import QwenGeometry
from vlserve.multimodal.attachment import Kind
from vlserve.multimodal.jobs import Shape


class GlmGeometry(QwenGeometry):
    fillers: dict[Kind, str] = {"image": "<|image|>"}
    start, end = "<|begin_of_image|>", "<|end_of_image|>"
    default_areas = 112 * 112, 28 * 28 * 15000

    def frames_in_size(self, frames: int) -> int:
        """The tower sees an image as a group of equal frames, and `size` counts them all."""
        return self.group

    def enlarged(self, shape: Shape) -> Shape:
        scale = max(1, self.unit / min(shape))
        return int(shape[0] * scale), int(shape[1] * scale)
