"""transformers' processor for SmolVLM2's video, less the resizing that needs torchvision."""

from types import SimpleNamespace

from transformers.models.smolvlm.processing_smolvlm import SmolVLMProcessor
from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
from transformers.video_utils import VideoMetadata


def frames_and_text(total, fps, *, rate=1, most=64, tokens=64):
    """The indices of a clip's sampled frames, and what replaces its placeholder."""
    clip = VideoMetadata(total_num_frames=total, fps=fps, duration=total / fps)
    clip.frames_indices = SmolVLMVideoProcessor.sample_frames(None, clip, most, rate).tolist()
    names = SimpleNamespace(
        image_seq_len=tokens,
        image_token="<image>",
        fake_image_token="<fake_token_around_image>",
        global_image_token="<global-img>",
    )
    text = SmolVLMProcessor.replace_video_token(names, {"video_metadata": [clip]}, 0)
    return clip.frames_indices, text
