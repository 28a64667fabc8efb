from tests.support.families.base import HIDDEN
from tests.support.families.qwen2_vl import VISION_CONTENT, Qwen2VL
from tests.support.families.qwen3 import Qwen3, tool_turns
from vlserve.types import Grid


class Qwen3VL(Qwen3, Qwen2VL):
    template = VISION_CONTENT + tool_turns()
    template_file = "chat_template.jinja"
    root = "model.language_model"
    vision = {"hidden_size": 48, "intermediate_size": 112, "out_hidden_size": HIDDEN}
    vision |= {"patch_size": 16, "num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
    tower_root = "model.visual"
    patch_bias = True
    mlp_names = ("linear_fc1", "linear_fc2")
    merger_names = ("norm", "linear_fc1", "linear_fc2")

    def text_config(self):
        rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
        return super().text_config() | {"num_hidden_layers": 3, "rope_scaling": rope}

    def placed(self, text):
        return {"text_config": text}

    def preprocessors(self):
        size = {"shortest_edge": 4 * 32 * 32, "longest_edge": 512 * 1024}
        image = self.image_processor() | {"size": size}
        video = image | {"video_processor_type": "Qwen3VLVideoProcessor"}
        del video["image_processor_type"]
        return {"preprocessor_config.json": image, "video_preprocessor_config.json": video}

    def tower(self, tensors, vision):
        super().tower(tensors, vision)
        width, count = vision["hidden_size"], vision["num_position_embeddings"]
        for index in range(len(vision.get("deepstack_visual_indexes", ()))):
            self.merger(tensors, f"deepstack_merger_list.{index}", width, 4 * width)
        tensors.add(f"{self.tower_root}.pos_embed.weight", (count, width), 0.5)

    def add_video(self, maker, pairs, height, width):
        for _ in range(pairs):
            maker.text(3).span(Grid(1, height, width), 2)

    def video_inputs(self, grids):
        """One video, which the model splits into pairs again."""
        return {"video_grid_thw": [[len(grids), *grids[0][1:]]]}


TINY = Qwen3VL("qwen3_vl", seed=6)
