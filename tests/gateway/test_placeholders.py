import pytest

from vlserve.errors import ApiError
from vlserve.gateway.placeholders import refuse_typed


@pytest.mark.parametrize(
    ("properties", "param"),
    [
        ({"<image>": {}}, "tools[0].properties"),
        ({"source": {"description": "An <image>"}}, "tools[0].properties.source.description"),
        ({"k" * 1000: ["<image>"]}, f"tools[0].properties.{'k' * 64}[0]"),
    ],
)
def test_a_placeholder_is_found_anywhere_in_a_tool(properties, param):
    with pytest.raises(ApiError) as refusal:
        refuse_typed({"tools": [{"properties": properties}]}, ["<image>"])
    assert refusal.value.param == param
