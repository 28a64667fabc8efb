"""What the small checkpoints share: a tokenizer, a Llama decoder and the ways to vary them.

Default initialisation hides bugs, so biases and norms are random too, and the weights are large
enough for a wrong position to move the logits.
"""

import json
from dataclasses import dataclass

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from vlserve.checkpoint.registry import FAMILIES
from vlserve.types import Grid

VOCAB_SIZE = 512  # more rows than any of the tokenizers has tokens
HIDDEN = 64
NORMALISATION = {"image_mean": [0.5, 0.45, 0.4], "image_std": [0.3, 0.25, 0.35]}
WORDS = (
    "user system assistant Assistant User _the _is _a _in _and _of _this _image _what What Hello "
    "_you _it _to _picture Describe _colour name true _cat"
)


@dataclass
class Tiny:
    """A family with images also has `add_image`, `oracle_inputs` and, with video, `add_video`."""

    family: str
    seed: int

    takes = ()  # "image", "video"
    mrope = False
    template = None
    template_file = "tokenizer_config.json"
    root = "model"
    tied = False
    qkv_bias = False
    qk_norm = False

    def write(self, folder):
        tokenizer = _tokenizer()
        special = {"tokenizer_class": "PreTrainedTokenizerFast"} | self.add_tokens(tokenizer)
        assert tokenizer.get_vocab_size() < VOCAB_SIZE
        tokenizer.save(str(folder / "tokenizer.json"))
        eos = tokenizer.token_to_id(special["eos_token"])
        text = self.text_config() | {"bos_token_id": None, "eos_token_id": eos}
        config = {
            "architectures": [FAMILIES[self.family]],
            "model_type": self.family,
            "torch_dtype": "float32",
            "tie_word_embeddings": self.tied,
        } | self.config(text, tokenizer.token_to_id)
        files = self.preprocessors() | {
            "config.json": config,
            "generation_config.json": {"eos_token_id": eos},
            "tokenizer_config.json": special | {"clean_up_tokenization_spaces": False},
        }
        if self.template_file.endswith(".jinja"):
            (folder / self.template_file).write_text(self.template)
        else:
            files.setdefault(self.template_file, {})["chat_template"] = self.template
        for name, value in files.items():
            (folder / name).write_text(json.dumps(value, indent=2))
        tensors = Tensors(self.seed)
        self.decoder(tensors, text)
        if self.takes:
            self.tower(tensors, config["vision_config"])
        save_file(dict(tensors), folder / "model.safetensors", {"format": "pt"})

    def add_tokens(self, tokenizer):
        """Returns the settings of tokenizer_config.json."""
        raise NotImplementedError

    def text_config(self):
        return {
            "vocab_size": VOCAB_SIZE,
            "hidden_size": HIDDEN,
            "intermediate_size": 160,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 4096,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 1000.0,  # low, so that every frequency turns within a small image
        }

    def config(self, text, token_id):
        return text

    def preprocessors(self):
        return {}

    def decoder(self, tensors, text):
        # A tied model with large embeddings would only ever repeat its last token.
        scale = 0.2 if self.tied else 1.0
        tensors.add(f"{self.root}.embed_tokens.weight", (VOCAB_SIZE, HIDDEN), scale)
        tensors.norm(f"{self.root}.norm", HIDDEN)
        if not self.tied:
            tensors.linear("lm_head", VOCAB_SIZE, HIDDEN, bias=False, gain=2.0)
        for index in range(text["num_hidden_layers"]):
            layer = f"{self.root}.layers.{index}"
            tensors.norm(f"{layer}.input_layernorm", HIDDEN)
            tensors.norm(f"{layer}.post_attention_layernorm", HIDDEN)
            self.mixer(tensors, layer, text)
            self.mlp(tensors, layer, text)

    def mixer(self, tensors, layer, text):
        name, head = f"{layer}.self_attn", text.get("head_dim", HIDDEN // 4)
        for part, heads in (("q", 4), ("k", 2), ("v", 2)):
            tensors.linear(f"{name}.{part}_proj", heads * head, HIDDEN, bias=self.qkv_bias)
        tensors.linear(f"{name}.o_proj", HIDDEN, 4 * head, bias=False)
        if self.qk_norm:
            tensors.norm(f"{name}.q_norm", head)
            tensors.norm(f"{name}.k_norm", head)

    def mlp(self, tensors, layer, text):
        inner = text["intermediate_size"]
        tensors.linear(f"{layer}.mlp.gate_proj", inner, HIDDEN, bias=False)
        tensors.linear(f"{layer}.mlp.up_proj", inner, HIDDEN, bias=False)
        tensors.linear(f"{layer}.mlp.down_proj", HIDDEN, inner, bias=False)


class StillImages(Tiny):
    """A family with M-RoPE that takes an image at its own size, and no video."""

    takes = ("image",)
    mrope = True
    template_file = "chat_template.jinja"

    def add_image(self, maker, height, width):
        maker.span(Grid(1, height, width), 1)

    def image_processor(self, folder):
        import transformers

        return getattr(transformers, f"{self.processor}ImageProcessorPil").from_pretrained(folder)

    def oracle_inputs(self, folder, prompt, length):
        import torch

        images = [frames_of(prompt.pixels[span.digest])[0] for span in prompt.spans]
        kinds = torch.zeros(1, length, dtype=torch.long)
        for span in prompt.spans:
            kinds[0, span.offset : span.end] = 1
        seen = self.image_processor(folder)(images, do_resize=False, return_tensors="pt")
        return {"mm_token_type_ids": kinds, **seen}


class Tensors(dict):
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def add(self, name, shape, scale, mean=0.0):
        self[name] = self.random.normal(mean, scale, shape).astype(np.float32)

    def linear(self, name, outputs, *inputs, bias=True, gain=1.2):
        self.add(f"{name}.weight", (outputs, *inputs), gain / np.sqrt(np.prod(inputs)))
        if bias:
            self.add(f"{name}.bias", outputs, 0.2)

    def norm(self, name, size, bias=False):
        self.add(f"{name}.weight", size, 0.2, mean=1.0)
        if bias:
            self.add(f"{name}.bias", size, 0.2)


def frames_of(pixels):
    shape = (pixels.frames, pixels.height, pixels.width, 3)
    return [Image.fromarray(frame) for frame in np.frombuffer(pixels.data, np.uint8).reshape(shape)]


def _tokenizer():
    vocab = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    for word in WORDS.replace("_", "Ġ").split():
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab:
                vocab[word[:end]] = len(vocab)
                merges.append((word[: end - 1], word[end - 1]))
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
