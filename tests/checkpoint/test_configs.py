import json
import re

import pytest
import transformers

from tests.support.checkpoints import FAMILIES, tiny
from tests.support.engines import edited, tiny_checkpoint, tiny_config
from tests.support.published import PUBLISHED, published
from vlserve.checkpoint import describe, load_checkpoint, registry
from vlserve.checkpoint.specs import ACTIVATIONS
from vlserve.errors import UsageError
from vlserve.multimodal.jobs import Header
from vlserve.multimodal.layout import Budget
from vlserve.multimodal.options import Options

# Each of our fields, and the names that transformers' classes give it, in order of preference.
TEXT = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_positions": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
}
VISION = {
    "hidden_size": "embed_dim hidden_size",
    "intermediate_size": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "patch_size": "patch_size",
    "merge_size": "spatial_merge_size",
    "temporal_patch_size": "temporal_patch_size",
    "tile_size": "image_size",
    "full_attention_layers": "fullatt_block_indexes",
    "deepstack_layers": "deepstack_visual_indexes",
    "position_embeddings": "num_position_embeddings",
}
# Stated, but not what transformers' model goes by.
UNREAD = {
    ("paddleocr_vl_vision", "tile_size"),
    ("paddleocr_vl_vision", "temporal_patch_size"),
    ("glm_ocr_vision", "tile_size"),
}


def assert_same(spec, config, fields):
    for field, names in fields.items():
        if (config.model_type, field) in UNREAD:
            continue
        for value in [getattr(config, name) for name in names.split() if hasattr(config, name)][:1]:
            assert getattr(spec, field) == (tuple(value) if isinstance(value, list) else value), (
                field
            )


def assert_read_as_transformers_does(folder, scratch):
    ours, config = describe("model", folder), transformers.AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    assert_same(ours.text, text, TEXT)
    assert ours.text.rope_theta == text.rope_parameters["rope_theta"]
    assert ours.text.tied_embeddings == config.tie_word_embeddings
    if section := text.rope_parameters.get("mrope_section"):
        assert ours.text.mrope_section == tuple(section)
    if ours.vision is not None:
        assert_same(ours.vision, config.vision_config, VISION)
        assert ours.vision.activation == ACTIVATIONS[config.vision_config.hidden_act]
    config.save_pretrained(scratch)
    saved = describe("model", scratch)
    assert (saved.family, saved.dtype, saved.text) == (ours.family, ours.dtype, ours.text)
    if ours.vision is not None:
        assert_same(saved.vision, config.vision_config, VISION)


@pytest.mark.parametrize("family", FAMILIES)
def test_small_configs_are_read_as_transformers_reads_them(family, tmp_path):
    assert_read_as_transformers_does(tiny(family), tmp_path)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_are_read_as_transformers_reads_them(name, tmp_path):
    assert_read_as_transformers_does(published(name), tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_config_leaves_out_is_transformers_default(family, tmp_path):
    config = {"model_type": family}
    if "scale_factor" in tiny_config(family):  # the default one does not divide the default tile
        config |= {"scale_factor": 1, "text_config": {"model_type": "llama", "hidden_size": 128}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_read_as_transformers_does(tmp_path, tmp_path / "saved")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mistral"}, "supported: LlamaForCausalLM, Qwen2ForCausalLM"),
        ({"architectures": ["Qwen2ForTokenClassification"]}, "TokenClassification (model type"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised as hqq; supported: FP8"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn rope scaling is not supported;"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "'factor'"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "sliding-window attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding-window attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ({"hidden_act": "relu"}, "'relu' is not supported"),
        ({"num_key_value_heads": 3}, "4 heads of size 16 with 3 key-value heads"),
        ({"num_hidden_layers": 0}, ">= 1 - at `$.num_hidden_layers`"),
        ({"rope_theta": float("inf")}, "at `$.rope_theta`"),
        ({"rms_norm_eps": float("nan")}, "at `$.rms_norm_eps`"),
        ({"hidden_size": "wide"}, "field 'hidden_size'"),
        ({"model_type": None}, "(model type none) is not supported"),
    ],
    ids=str,
)
def test_what_would_run_wrongly_is_refused(tmp_path, changes, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        edited("qwen2", tmp_path, config=lambda config: config.update(changes))


def test_a_sliding_window_that_no_layer_uses_is_accepted(tmp_path):
    unused = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}
    checkpoint = edited("qwen2", tmp_path, config=lambda config: config.update(unused))
    assert checkpoint.text == tiny_checkpoint("qwen2").text


def test_stop_tokens_are_the_union_of_three_files(tmp_path):
    checkpoint = edited(
        "qwen3_vl",
        tmp_path,
        config=lambda config: config["text_config"].update(eos_token_id=3),
        generation_config=lambda config: config.update(eos_token_id=[5, 4, 9999]),
    )
    assert checkpoint.stop_token_ids == (3, 4, 5, *tiny_checkpoint("qwen3_vl").stop_token_ids)


@pytest.mark.parametrize(
    ("stated", "defaults"),
    [
        ({"top_p": None}, {}),
        ({"do_sample": True, "top_k": 1, "temperature": 0.1}, {"top_k": 1, "temperature": 0.1}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
    ],
)
def test_sampling_defaults_are_what_the_file_states(tmp_path, stated, defaults):
    checkpoint = edited("llama", tmp_path, generation_config=lambda config: config.update(stated))
    assert checkpoint.sampling_defaults == defaults


def test_a_normalisation_that_is_not_finite_is_refused(tmp_path):
    mean = [float("nan"), 0, 0]
    with pytest.raises(UsageError, match="image_mean"):
        edited("idefics3", tmp_path, preprocessor_config=lambda c: c.update(image_mean=mean))


@pytest.mark.parametrize("family", ["qwen2_vl", "smolvlm"])
def test_a_preprocessors_sizes_are_checked_at_the_start_and_may_be_quoted(family):
    def tokens(size):
        geometry = registry.family(family).geometry(tiny_checkpoint(family), {"size": size})
        return geometry.image(Header(900, 800), Options(), Budget(2000, 0)).tokens

    assert tokens({"longest_edge": "128"}) == tokens({"longest_edge": 128}) != tokens({})
    for size in (384, {"longest_edge": "large"}, {"longest_edge": -1}):
        with pytest.raises(UsageError, match=r"the preprocessor's config: .*\$\.size"):
            tokens(size)


def test_normalisation_is_read_from_a_saved_processor(tmp_path):
    edited("qwen2_vl", tmp_path)
    saved = {"image_processor": {"image_mean": 0.25, "image_std": [1, 2, 4]}}
    (tmp_path / "processor_config.json").write_text(json.dumps(saved))
    vision = load_checkpoint(str(tmp_path)).vision
    assert (vision.image_mean, vision.image_std) == ((0.25,) * 3, (1, 2, 4))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_is_read(tmp_path, encoding):
    expected, path = edited("llama", tmp_path), tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    assert load_checkpoint(str(tmp_path)) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", '{"model_type": ', "config.json is not valid JSON"),
        ("config.json", "[]", "config.json does not hold a JSON object"),
        ("config.json", None, "the folder has no config.json"),
        ("generation_config.json", '{"top_p": 7}', "generation_config.json: .*top_p"),
        ("model.safetensors", None, "safetensors files only"),
    ],
)
def test_a_broken_folder_gets_one_line(tmp_path, name, text, message):
    edited("llama", tmp_path)
    (tmp_path / name).unlink()
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=f"^cannot load {tmp_path}: .*{message}.*$"):
        load_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("shard", "message"), [("../other.safetensors", "outside"), ("b.safetensors", "b.*is missing")]
)
def test_an_index_must_name_files_of_its_own_folder(tmp_path, shard, message):
    edited("llama", tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    index = {"weight_map": {"x": "a.safetensors", "y": shard}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UsageError, match=message):
        load_checkpoint(str(tmp_path))


def test_a_path_that_is_not_a_folder_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(UsageError, match="no such folder"):
        load_checkpoint(str(tmp_path / "absent"))
    with pytest.raises(UsageError, match="that is a file"):
        load_checkpoint(str(tiny("llama") / "config.json"))
