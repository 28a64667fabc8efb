"""llama.cpp's own server, with a model that is written here: it recites the alphabet."""

import os
import shlex
import shutil
import string

import gguf
import numpy as np

from tests.support.upstreams import free_port

PROGRAM = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))
WIDTH = 32
BALLAST = 1 << 16  # units of the MLP, so that a stream lasts until it is cut
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CONTROL = ["<|endoftext|>", "<fake_token_around_image>", "<global-img>"]


def alphabet(length):
    return (string.ascii_lowercase * length)[:length]


class LlamaCpp:
    def __init__(self, folder):
        _write_decoder(folder / "text.gguf")
        _write_tower(folder / "tower.gguf")
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        words = [PROGRAM, "-m", folder / "text.gguf", "--mmproj", folder / "tower.gguf"]
        words += ["--port", port, "-t", 1, "-c", 8192, "-np", 2, "--offline", "--no-warmup"]
        self.command = shlex.join(map(str, words))


def _write_decoder(path):
    """Its one layer adds nothing, so each letter leads to the next, and anything else to `a`."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    # GPT-2 spells the other bytes with the characters from 256 on.
    tokens = [*map(chr, visible), *map(chr, range(256, 256 + 256 - len(visible))), "ĊĊ", *CONTROL]
    embedding, head = np.zeros((2, len(tokens), WIDTH), np.float32)
    for row, token in enumerate(tokens):
        place = string.ascii_lowercase.find(token) if len(token) == 1 else -1
        embedding[row, place if place >= 0 else 25] = 1
        head[row, (place - 1) % 26] = 10 * (place >= 0)
    file = gguf.GGUFWriter(path, "llama")
    file.add_context_length(8192)
    file.add_embedding_length(WIDTH)
    file.add_feed_forward_length(BALLAST)
    file.add_block_count(1)
    file.add_head_count(1)
    file.add_layer_norm_rms_eps(1e-5)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2")
    file.add_token_list(tokens)
    file.add_token_types([3 if token in CONTROL else 1 for token in tokens])
    file.add_token_merges(["Ċ Ċ"])
    file.add_bos_token_id(tokens.index(CONTROL[0]))
    file.add_eos_token_id(tokens.index(CONTROL[0]))
    file.add_chat_template(TEMPLATE)
    tensors = {"token_embd.weight": embedding, "output.weight": head}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[f"{name}.weight"] = np.ones(WIDTH)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
        tensors[f"blk.0.{name}.weight"] = np.zeros((WIDTH, WIDTH))
    tensors["blk.0.ffn_gate.weight"] = tensors["blk.0.ffn_up.weight"] = np.zeros((BALLAST, WIDTH))
    tensors["blk.0.ffn_down.weight"] = np.zeros((WIDTH, BALLAST))
    _finish(file, tensors)


def _write_tower(path):
    file = gguf.GGUFWriter(path, "clip")
    file.add_clip_has_vision_encoder(True)
    file.add_clip_projector_type("idefics3")
    file.add_vision_image_size(64)
    file.add_vision_preproc_image_size(64)
    file.add_vision_patch_size(16)
    file.add_vision_projector_scale_factor(2)
    file.add_vision_projection_dim(WIDTH)
    file.add_vision_embedding_length(WIDTH)
    file.add_vision_feed_forward_length(2 * WIDTH)
    file.add_vision_block_count(1)
    file.add_vision_head_count(1)
    file.add_vision_attention_layernorm_eps(1e-6)
    file.add_vision_image_mean([0.5] * 3)
    file.add_vision_image_std([0.5] * 3)
    shapes = {"patch_embd": (WIDTH, 3, 16, 16), "post_ln": (WIDTH,)}
    shapes |= {"blk.0.ffn_up": (2 * WIDTH, WIDTH), "blk.0.ffn_down": (WIDTH, 2 * WIDTH)}
    shapes |= {f"blk.0.ln{number}": (WIDTH,) for number in (1, 2)}
    shapes |= {f"blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    tensors = {"v.position_embd.weight": np.ones((16, WIDTH))}
    tensors["mm.model.fc.weight"] = np.ones((WIDTH, 4 * WIDTH))
    for name, shape in shapes.items():
        tensors |= {f"v.{name}.weight": np.zeros(shape), f"v.{name}.bias": np.ones(shape[0])}
    _finish(file, tensors)


def _finish(file, tensors):
    for name, values in tensors.items():
        file.add_tensor(name, values.astype(np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
