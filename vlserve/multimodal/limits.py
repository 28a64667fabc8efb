"""The fixed limits on messages and media. docs/limits.md lists them."""

from vlserve.config import GIB, MIB

MESSAGES = 10_000
PARTS = 20_000  # content parts and tool calls, in all messages together
CHARACTERS_PER_TOKEN = 32  # text longer than this times the context is refused untokenised
PER_PROMPT = {"image": 100, "video": 4}  # defaults of --limit-mm-per-prompt

IMAGE_PIXELS = 120_000_000
TOO_MANY_PIXELS = f"the image has more pixels than the limit of {IMAGE_PIXELS:,}"
REQUEST_PIXELS = 2_000_000_000  # of images and listed frames, as stored in their files
PROFILE_BYTES = 16 * MIB  # of a PNG's colour profile, inflated
URL_CHARACTERS = 16_384  # for http(s) and file URLs
REDIRECTS = 5
FETCHES = 64  # at once, for all requests: each takes a file descriptor
HOST_FETCHES = 32  # of those, so that a host that hangs holds up only its own

DPI = 144  # of a PDF's pages, unless a request says otherwise
DPI_RANGE = (18, 1200)
PAGES_CHARACTERS = 1000  # of a `pages` option
DOCUMENT_PAGES = 10_000
TOO_MANY_PAGES = f"the file has more pages than the limit of {DOCUMENT_PAGES:,}"
PAGE_CHARACTERS = 50_000  # of a text layer; the rest is not used

SAMPLED_FRAMES = 768
VIDEO_FRAMES = 216_000
VIDEO_SECONDS = 3600
VIDEO_FRAME_PIXELS = 8192 * 4320
VIDEO_TIMEOUTS = 4  # decoding a video may take this many times --media-timeout

WORKER_MEMORY = 3 * GIB
CACHED_HEADERS = 4096
CACHE_BYTES = 256 * MIB
BACKGROUND_CACHE_BYTES = 32 * MIB
