import pytest
from msgspec import structs

from tests.support.checkpoints import tiny
from vlserve.checkpoint import load_checkpoint
from vlserve.checkpoint.shards import Shard, check_size
from vlserve.errors import UsageError
from vlserve.spec import RecurrentSpec, TextSpec

SIZES = {"vocab_size": 100, "hidden_size": 8, "layers": 1, "head_dim": 8, "max_positions": 8}
SPEC = TextSpec(**SIZES, intermediate_size=29568, heads=64, kv_heads=8, norm_eps=1, rope_theta=1)
RECURRENT = RecurrentSpec(key_heads=3, value_heads=6, key_dim=8, value_dim=8, taps=4)


@pytest.mark.parametrize(
    ("changes", "size", "sizes"),
    [
        ({"heads": 28, "kv_heads": 4}, 8, "1, 2, 4 or 28"),
        ({"heads": 28, "kv_heads": 4}, 7, "1, 2, 4 or 28"),
        ({"heads": 9, "kv_heads": 3}, 2, "1, 3 or 9"),
        ({"heads": 12, "kv_heads": 2}, 10**9, "1, 2, 4, 6 or 12"),
        ({"recurrent": RECURRENT}, 2, "1"),
    ],
)
def test_a_size_that_cannot_divide_the_model_is_refused_with_those_that_can(changes, size, sizes):
    with pytest.raises(UsageError, match=f"^--tensor-parallel-size {size} .* use {sizes}$"):
        check_size(structs.replace(SPEC, **changes), size)


def test_it_is_refused_when_the_checkpoint_is_read():
    with pytest.raises(UsageError, match="4 attention heads and 2 key heads; use 1, 2 or 4"):
        load_checkpoint(str(tiny("llama")), ranks=3)


@pytest.mark.parametrize("size", [2, 4, 8, 16])
@pytest.mark.parametrize(("inner", "run"), [(29568, 128), (3420, 128), (512, 32), (24, 1)])
def test_an_mlps_units_are_dealt_out_once_and_in_whole_groups(inner, run, size):
    stops = [0]
    for rank in range(size):
        shard = Shard(rank, size)
        own = shard.split_decoder("model", structs.replace(SPEC, intermediate_size=inner))
        whole, (part,) = shard.cut("model.layers.12.mlp.down_proj").locate(own.intermediate_size)
        assert (whole, part.start) == (inner, stops[-1])
        assert part.start % run == 0 and 0 < own.intermediate_size <= inner / size + 128
        stops.append(part.stop)
    assert stops[-1] == inner
