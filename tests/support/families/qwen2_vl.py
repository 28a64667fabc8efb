from tests.support.families.base import HIDDEN, NORMALISATION, frames_of
from tests.support.families.qwen2 import PLAIN_TURNS, Qwen2
from vlserve.types import Grid

VISION_CONTENT = """\
{%- macro show(content) -%}
{%- if content is string -%}{{- content -}}{%- else -%}
{%- for part in content or [] -%}
{%- if part.type in ('image', 'image_url') -%}<|vision_start|><|image_pad|><|vision_end|>
{%- elif part.type == 'video' -%}<|vision_start|><|video_pad|><|vision_end|>
{%- else -%}{{- part.text -}}{%- endif -%}
{%- endfor -%}
{%- endif -%}
{%- endmacro -%}"""


class Qwen2VL(Qwen2):
    takes = ("image", "video")
    mrope = True
    template = VISION_CONTENT + PLAIN_TURNS
    template_file = "chat_template.json"
    tied = False
    processor = "Qwen2VL"
    vision = {"embed_dim": 32, "mlp_ratio": 2, "hidden_size": HIDDEN, "patch_size": 14}
    tower_root = "visual"
    layer_norm = True
    patch_bias = False
    mlp_names = ("fc1", "fc2")
    merger_names = ("ln_q", "mlp.0", "mlp.2")
    time_step = 1.0

    def config(self, text, token_id):
        vision = {"depth": 3, "num_heads": 2, "spatial_merge_size": 2, "temporal_patch_size": 2}
        return self.placed(text) | {
            "image_token_id": token_id("<|image_pad|>"),
            "video_token_id": token_id("<|video_pad|>"),
            "vision_start_token_id": token_id("<|vision_start|>"),
            "vision_end_token_id": token_id("<|vision_end|>"),
            "vision_config": vision | self.vision,
        }

    def placed(self, text):
        """The decoder's settings, where config.json holds them."""
        return text | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}

    def preprocessors(self):
        limits = {"min_pixels": 4 * 28 * 28, "max_pixels": 512 * 28 * 28}
        return {"preprocessor_config.json": self.image_processor() | limits}

    def image_processor(self):
        sizes = {"temporal_patch_size": 2, "merge_size": 2, "patch_size": self.vision["patch_size"]}
        return NORMALISATION | sizes | {"image_processor_type": f"{self.processor}ImageProcessor"}

    def tower(self, tensors, vision):
        width = self.blocks(tensors, vision)
        self.merger(tensors, "merger", width, width)

    def blocks(self, tensors, vision):
        """Returns their width."""
        root, patch = self.tower_root, vision["patch_size"]
        width = vision.get("embed_dim", vision["hidden_size"])
        inner = vision.get("intermediate_size") or width * vision["mlp_ratio"]
        *ups, down = self.mlp_names
        tensors.linear(f"{root}.patch_embed.proj", width, 3, 2, patch, patch, bias=self.patch_bias)
        for index in range(vision["depth"]):
            block = f"{root}.blocks.{index}"
            tensors.norm(f"{block}.norm1", width, self.layer_norm)
            tensors.norm(f"{block}.norm2", width, self.layer_norm)
            tensors.linear(f"{block}.attn.qkv", 3 * width, width)
            tensors.linear(f"{block}.attn.proj", width, width)
            for up in ups:
                tensors.linear(f"{block}.mlp.{up}", inner, width)
            tensors.linear(f"{block}.mlp.{down}", width, inner)
        return width

    def merger(self, tensors, name, width, norm_size):
        norm, up, down = (f"{self.tower_root}.{name}.{part}" for part in self.merger_names)
        tensors.norm(norm, norm_size, self.layer_norm)
        tensors.linear(up, 4 * width, 4 * width)
        tensors.linear(down, HIDDEN, 4 * width)

    def add_image(self, maker, height, width):
        maker.span(Grid(1, height, width), 1)

    def add_video(self, maker, pairs, height, width):
        maker.span(Grid(pairs, height, width), 2 * pairs, self.time_step)

    def oracle_inputs(self, folder, prompt, length):
        """The video processor needs torchvision, so frames pass through the one for images."""
        import torch
        import transformers

        kind = getattr(transformers, f"{self.processor}ImageProcessorPil")
        processor, kinds = kind.from_pretrained(folder), torch.zeros(1, length, dtype=torch.long)
        patches, grids = {1: [], 2: []}, {1: [], 2: []}
        for span in prompt.spans:
            frames = frames_of(prompt.pixels[span.digest])
            done = processor(frames, do_resize=False, return_tensors="pt")
            values, (_, rows, columns) = done.pixel_values, done.image_grid_thw[0].tolist()
            kind = 1 if len(frames) == 1 else 2
            kinds[0, span.offset : span.end] = kind
            if kind == 2:  # a patch holds two frames, where an image's holds one frame twice
                pairs = values.view(span.grid.t, 2, rows * columns, 3, 2, -1)[..., 0, :]
                values = pairs.permute(0, 2, 3, 1, 4).reshape(-1, values.shape[1])
            patches[kind].append(values)
            grids[kind].append([span.grid.t, rows, columns])
        inputs = {"mm_token_type_ids": kinds}
        if grids[1]:
            inputs["pixel_values"] = torch.cat(patches[1])
            inputs["image_grid_thw"] = torch.tensor(grids[1])
        if grids[2]:
            inputs["pixel_values_videos"] = torch.cat(patches[2])
            inputs |= {name: torch.tensor(x) for name, x in self.video_inputs(grids[2]).items()}
        return inputs

    def video_inputs(self, grids):
        return {"video_grid_thw": grids}


TINY = Qwen2VL("qwen2_vl", seed=4)
