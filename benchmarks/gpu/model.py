"""A checkpoint's folder without weights, for `--load-format dummy`."""

import json
import string
from itertools import islice, product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.families.qwen2 import PLAIN_TURNS, SPECIALS
from tests.support.families.qwen2_vl import VISION_CONTENT

TOKEN = {name: number for number, name in enumerate(SPECIALS)}
FIRST_TEXT_TOKEN = len(SPECIALS)
PIXELS_PER_TOKEN = 28  # along one side


def write_checkpoint(folder: Path, tiny: bool) -> None:
    """Qwen2.5-VL-7B's shapes, or a small model with the same heads."""
    width, heads = (256, 1) if tiny else (3584, 16)
    config = {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "torch_dtype": "float32" if tiny else "bfloat16",
        "vocab_size": 512 if tiny else 152064,
        "hidden_size": width,
        "intermediate_size": 512 if tiny else 18944,
        "num_hidden_layers": 2 if tiny else 28,
        "num_attention_heads": 2 if tiny else 28,
        "num_key_value_heads": 1 if tiny else 4,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": TOKEN["<|im_end|>"],
        "image_token_id": TOKEN["<|image_pad|>"],
        "video_token_id": TOKEN["<|video_pad|>"],
        "vision_start_token_id": TOKEN["<|vision_start|>"],
        "vision_end_token_id": TOKEN["<|vision_end|>"],
        "vision_config": {
            "depth": 2 if tiny else 32,
            "num_heads": heads,
            "hidden_size": 80 * heads,
            "intermediate_size": 108 if tiny else 3420,
            "out_hidden_size": width,
            "fullatt_block_indexes": [1] if tiny else [7, 15, 23, 31],
        },
    }
    files = {
        "config.json": config,
        "preprocessor_config.json": {"min_pixels": 3136, "max_pixels": 12845056},
        "tokenizer_config.json": {"chat_template": VISION_CONTENT + PLAIN_TURNS},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    _tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))


def _tokenizer(size: int) -> Tokenizer:
    """It reads text a byte at a time. Its other tokens are words, so that every draw is sent."""
    words = ("Ġ" + "".join(letters) for letters in product(string.ascii_lowercase, repeat=4))
    names = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    names += islice(words, size - len(names))
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer
