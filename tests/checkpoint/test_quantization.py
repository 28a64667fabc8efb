import re

import pytest

from vlserve.checkpoint.quantization import check_flag, read_quantization
from vlserve.errors import UsageError
from vlserve.spec import Scheme

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def compressed(layout="float-quantized", targets=("Linear",), **weights):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", "group_size": None} | weights
    groups = {"group_0": {"targets": list(targets), "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def read(stated):
    return read_quantization({"quantization_config": stated})


def test_it_may_be_stated_for_the_decoder_alone_and_differ_by_module():
    dynamic = {"-:.*attn.*": {}, "+:.*down_proj": {"bits": 8, "group_size": -1}}
    stated = read_quantization(
        {"text_config": {"quantization_config": GPTQ | {"dynamic": dynamic}}}
    )
    assert stated.schemes == (Scheme(kind="int", bits=4, inputs=128), Scheme(kind="int", bits=8))


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "an unknown method"),
        (FP8 | {"fmt": "e5m2"}, "fp8 in e5m2"),
        (FP8 | {"weight_block_size": [-1, 128]}, "fp8 in blocks of -1 by 128"),
        (AWQ | {"version": "GEMV"}, "awq in 4 bits, version gemv"),
        (AWQ | {"backend": "llm-awq"}, "awq for llm-awq"),
        (GPTQ | {"bits": 3}, "gptq with 3-bit ints"),
        (GPTQ | {"dynamic": {".*mlp.*": {"bits": 2}}}, "gptq with 2-bit ints"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq in the marlin layout"),
        (compressed("nvfp4-pack-quantized", num_bits=4), "in nvfp4-pack-quantized"),
        (compressed("mxfp8-quantized"), "in mxfp8-quantized"),
        (compressed(strategy="tensor_group"), "floats scaled by tensor_group"),
        (compressed("pack-quantized", type="int", num_bits=6), "with 6-bit ints"),
        (compressed(targets=["Embedding"]), "quantised embeddings"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "with transforms"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_another_variant_is_refused_by_name(stated, name):
    with pytest.raises(UsageError, match=f"{re.escape(name)}.*; supported: FP8"):
        read(stated)


@pytest.mark.parametrize(
    ("stated", "accepted"),
    [
        (None, {"int8", "fp8"}),
        (FP8, {"fp8"}),
        (AWQ, {"awq", "moe_wna16"}),
        (GPTQ, {"gptq", "moe_wna16"}),
        (compressed(), {"compressed-tensors", "fp8"}),
    ],
)
def test_the_flag_converts_ordinary_weights_or_agrees_with_the_checkpoint(stated, accepted):
    for flag in ("int8", "fp8", "awq", "gptq", "compressed-tensors", "moe_wna16"):
        if flag in accepted:
            check_flag(flag, read(stated))
        else:
            with pytest.raises(UsageError, match=f"--quantization {flag} .* Leave it out"):
                check_flag(flag, read(stated))
