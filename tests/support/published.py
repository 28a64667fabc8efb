"""Configs and tensor listings of published checkpoints, kept beside the checkout if at all."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3] / "shared" / "checkpoints"
PUBLISHED = [
    "Qwen2-VL-2B-Instruct",
    "Qwen2.5-VL-3B-Instruct",
    "Qwen2.5-VL-7B-Instruct",
    "Qwen3-VL-4B-Instruct",
    "Qwen3-VL-8B-Instruct",
    "Qwen3.5-0.8B",
    "Qwen3.5-9B",
]


def published(name):
    if not (ROOT / name).is_dir():
        pytest.skip("the published checkpoints are not beside the checkout")
    return ROOT / name
