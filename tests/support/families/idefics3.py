from tests.support.families.base import HIDDEN, NORMALISATION, Tiny, frames_of
from vlserve.types import Grid

SPECIALS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    *("<fake_token_around_image>", "<image>", "<end_of_utterance>"),
]
TEMPLATE = """\
{{- '<|im_start|>' -}}
{%- for turn in messages -%}
{{- turn.role | capitalize + ': ' -}}
{%- for part in turn.content -%}
{{- '<image>' if part.type == 'image' else part.text -}}
{%- endfor -%}
{{- '<end_of_utterance>\\n' -}}
{%- endfor -%}
{{- 'Assistant:' if add_generation_prompt -}}"""


class Idefics3(Tiny):
    takes = ("image",)
    template = TEMPLATE
    template_file = "chat_template.json"
    root = "model.text_model"
    processor = "Idefics3"

    def add_tokens(self, tokenizer):
        tokenizer.add_special_tokens(SPECIALS)
        special = {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>"}
        return special | {"pad_token": "<|im_end|>"}

    def config(self, text, token_id):
        vision = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
        vision |= {"num_attention_heads": 2, "image_size": 64, "patch_size": 8}
        top = {"image_token_id": token_id("<image>"), "scale_factor": 2}
        return top | {"text_config": text | {"model_type": "llama"}, "vision_config": vision}

    def preprocessors(self):
        processor = {"processor_class": f"{self.processor}Processor"}
        image = NORMALISATION | {"image_processor_type": f"{self.processor}ImageProcessor"}
        image |= {"max_image_size": {"longest_edge": 64}, "size": {"longest_edge": 192}}
        image |= {"resample": 1, "do_image_splitting": True}
        return {
            "preprocessor_config.json": processor | image,
            "processor_config.json": processor | {"image_seq_len": 16},
        }

    def tower(self, tensors, vision):
        siglip(tensors, "model.vision_model", vision)
        width = 4 * vision["hidden_size"]
        tensors.linear("model.connector.modality_projection.proj", HIDDEN, width, bias=False)

    def add_image(self, maker, height, width):
        """Two tiles, whatever the size."""
        maker.span(Grid(1, 4, 4), 1).text(1).span(Grid(1, 4, 4), 1)

    def oracle_inputs(self, folder, prompt, length):
        import transformers

        kind = getattr(transformers, f"{self.processor}ImageProcessorPil")
        tiles = [frames_of(prompt.pixels[span.digest])[0] for span in prompt.spans]
        options = {"do_resize": False, "do_image_splitting": False, "return_tensors": "pt"}
        return kind.from_pretrained(folder)([tiles], **options)


def siglip(tensors, root, vision):
    width, inner = vision["hidden_size"], vision["intermediate_size"]
    patch = vision["patch_size"]
    tensors.linear(f"{root}.embeddings.patch_embedding", width, 3, patch, patch)
    patches = (vision["image_size"] // patch) ** 2
    tensors.add(f"{root}.embeddings.position_embedding.weight", (patches, width), 0.5)
    for index in range(vision["num_hidden_layers"]):
        layer = f"{root}.encoder.layers.{index}"
        tensors.norm(f"{layer}.layer_norm1", width, bias=True)
        tensors.norm(f"{layer}.layer_norm2", width, bias=True)
        for name in ("q", "k", "v", "out"):
            tensors.linear(f"{layer}.self_attn.{name}_proj", width, width)
        tensors.linear(f"{layer}.mlp.fc1", inner, width)
        tensors.linear(f"{layer}.mlp.fc2", width, inner)
    tensors.norm(f"{root}.post_layernorm", width, bias=True)


TINY = Idefics3("idefics3", seed=3)
