from vlserve.models.qwen2_vl.geometry import QwenGeometry
from vlserve.multimodal.attachment import Kind
from vlserve.multimodal.jobs import Shape


class PaddleGeometry(QwenGeometry):
    fillers: dict[Kind, str] = {"image": "<|IMAGE_PLACEHOLDER|>"}
    start, end = "<|IMAGE_START|>", "<|IMAGE_END|>"
    default_areas = 384 * 384, 1536 * 1536

    def enlarged(self, shape: Shape) -> Shape:
        (width, height), unit = shape, self.unit
        if height < unit:
            width, height = round(width * unit / height), unit
        if width < unit:
            width, height = unit, round(height * unit / width)
        return width, height
