"""The fixed limits on messages and media. docs/images.md lists them."""

from vlserve.config import GIB, MIB

MESSAGES = 10_000
PARTS = 20_000  # content parts and tool calls, in all messages together
CHARACTERS_PER_TOKEN = 32  # text longer than this times the context is refused untokenised
PER_PROMPT = {"image": 100, "video": 4}  # defaults of --limit-mm-per-prompt

IMAGE_PIXELS = 120_000_000
REQUEST_PIXELS = 2_000_000_000  # of images and listed frames, as stored in their files
URL_CHARACTERS = 16_384  # for http(s) and file URLs
REDIRECTS = 5

SAMPLED_FRAMES = 768
VIDEO_FRAMES = 216_000
VIDEO_SECONDS = 3600
VIDEO_FRAME_PIXELS = 8192 * 4320
VIDEO_TIMEOUTS = 4  # decoding a video may take this many times --media-timeout

WORKER_MEMORY = 3 * GIB
CACHED_HEADERS = 4096
CACHE_BYTES = 256 * MIB
BACKGROUND_CACHE_BYTES = 32 * MIB
