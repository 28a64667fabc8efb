"""How large a step, an image and the caches may be, so that no valid work runs out of memory."""

import logging
import math
from dataclasses import dataclass, replace

from vlserve.config import GIB, MIB, Settings
from vlserve.errors import UsageError
from vlserve.models.interface import Model
from vlserve.models.tower import Tower

log = logging.getLogger(__name__)

# The products of one SmolVLM tile. A CPU step is about this long, so streams keep moving.
CPU_STEP_FLOPS = 175e9
# With fewer of a prompt's rows for each expert, a CPU step waits for memory and not for arithmetic.
ROWS_PER_EXPERT = 16
# Qwen's own limit for one image, and 256 of SmolVLM's tiles.
ENCODER_CACHE_TOKENS = 16384
SMALLEST_ENCODER_CACHE = 1024
# For one token id: logits and their logarithms, copies, a penalty's count, and a prompt's scores.
SAMPLER_BYTES = 36
# The native kernels' rows for drafts, and their cost as `benchmarks.speculation` measures it.
CPU_DRAFT_ROWS, CPU_ROW_COST = 32, 0.15
# Tiles share a pass of the tower on a GPU, up to this many patches.
PASS_PATCHES = 16384
# More snapshots than this would hardly be used.
SNAPSHOTS_PER_SEQUENCE = 8
# A cache size that was worked out for a context in 16-bit numbers holds it with their scales too.
SCALES_ALLOWANCE = 33 / 32
# The allocator's slack, grammars, and the prompts of running sequences.
HEADROOM = 192 * MIB


@dataclass(frozen=True)
class StepLimits:
    """The most work in one step. The fields are those of `Capacity`."""

    max_num_batched_tokens: int
    max_num_seqs: int
    encoder_cache_tokens: int
    encoder_budget: int
    draft_rows: int = 0
    row_cost: float = 0.0

    @property
    def logit_rows(self) -> int:
        return max(self.max_num_seqs, self.draft_rows)


@dataclass(frozen=True)
class CacheBudget:
    """Bytes for the KV cache: when no flag says otherwise, and the most that a flag may ask."""

    default: int
    most: int


def step_limits(
    settings: Settings, model: Model, tokens: int, encoder_budget: int, encoder_cache_tokens: int
) -> StepLimits:
    """A device's defaults, under the flags. Every running sequence must fit in a step."""
    tokens = settings.max_num_batched_tokens or max(tokens, settings.max_num_seqs)
    seqs = min(settings.max_num_seqs, tokens)
    if model.tower is None:
        return StepLimits(tokens, seqs, 0, 1)
    return StepLimits(tokens, seqs, encoder_cache_tokens, encoder_budget)


def with_drafts(
    limits: StepLimits, settings: Settings, model: Model, rows: int, cost: float
) -> StepLimits:
    """A recurrent state cannot be taken back, so a model with one does not speculate."""
    if not settings.speculative_decoding or model.footprint.state_bytes:
        return limits
    if (experts := model.spec.experts) is not None:
        cost = max(cost, (1 - experts.chosen / experts.count) / 2)  # a row reads experts of its own
    return replace(limits, draft_rows=min(rows, limits.max_num_batched_tokens), row_cost=cost)


def cpu_limits(settings: Settings, model: Model, free: int) -> StepLimits:
    flops = 2 * model.parameters * model.ranks.size  # ranks share the cores
    tokens = min(max(2 ** round(math.log2(CPU_STEP_FLOPS / flops)), 64), 2048)
    if (experts := model.spec.experts) is not None:
        tokens = max(tokens, ROWS_PER_EXPERT * experts.count // experts.chosen)
    tower, budget, cached = model.tower, 1, ENCODER_CACHE_TOKENS
    if tower is not None:
        flops = 2 * tower.layers[0].parameters * tower.spec.merge_size**2 * model.ranks.size
        budget = max(1, min(int(CPU_STEP_FLOPS / flops), 4096 * len(tower.layers)))
        if tower.spec.tile_size:
            tile = longest_span(tower, cached) * len(tower.layers)
            budget = budget // tile * tile or budget
        while cached > SMALLEST_ENCODER_CACHE and image_bytes(model, cached) > free // 3:
            cached //= 2
        if cached < ENCODER_CACHE_TOKENS and not tower.spec.tile_size:
            log.info("Memory limits an image or a video to %d tokens", cached)
    limits = step_limits(settings, model, tokens, budget, cached)
    if model.kernels.name != "cpu":  # the others attend a sequence at a time, or are interpreted
        return limits
    return with_drafts(limits, settings, model, CPU_DRAFT_ROWS, CPU_ROW_COST)


def longest_span(tower: Tower, encoder_cache_tokens: int) -> int:
    spec = tower.spec
    if spec.tile_size is None:
        return encoder_cache_tokens
    return (spec.tile_size // spec.patch_size // spec.merge_size) ** 2


def longest_pass(tower: Tower, encoder_cache_tokens: int) -> int:
    """The most tokens in one pass of a tower. On a CPU, one tile keeps the cores busy."""
    span = longest_span(tower, encoder_cache_tokens)
    if tower.kernels.device.type == "cpu":
        return span
    return max(span, min(PASS_PATCHES // tower.spec.merge_size**2, encoder_cache_tokens))


def image_bytes(model: Model, encoder_cache_tokens: int) -> int:
    """A full embedding cache, and the largest image in a layer. In float32."""
    if model.tower is None:
        return 0
    spec = model.tower.spec
    embedding = model.spec.hidden_size * (1 + len(spec.deepstack_layers))
    pixels = 3 * spec.temporal_patch_size * spec.patch_size**2
    patch = 12 * spec.hidden_size + 2 * pixels
    span = longest_span(model.tower, encoder_cache_tokens)
    largest = span * (spec.merge_size**2 * patch + 2 * embedding)
    slab = model.tower.kernels.slab_rows * 4 * spec.intermediate_size
    return 4 * (encoder_cache_tokens * embedding + largest + slab)


def step_bytes(model: Model, limits: StepLimits, context: int) -> int:
    """The largest step's activations, one context gathered from the cache, and the sampler."""
    spec = model.spec
    heads = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
    token = 4 * (4 * spec.hidden_size + 3 * heads + 4 * spec.intermediate_size)
    if spec.recurrent is not None:
        token += 4 * 3 * spec.recurrent.projected
    if (experts := spec.experts) is not None:
        picks = experts.chosen + -(-experts.shared_size // experts.size)
        token += 4 * 2 * picks * (spec.hidden_size + experts.size)
    gathered = context * (8 * spec.kv_heads * spec.head_dim + 6 * model.kernels.slab_rows)
    sampler = limits.logit_rows * spec.vocab_size * SAMPLER_BYTES
    return limits.max_num_batched_tokens * token + gathered + sampler


def cpu_cache_budget(
    settings: Settings, model: Model, limits: StepLimits, free: int
) -> CacheBudget:
    """By default, half of what is left at most: the front end and its queue share this memory."""
    context = settings.max_model_len or model.spec.max_positions
    context = min(context, model.spec.max_positions, free // model.footprint.token_bytes)
    working = step_bytes(model, limits, context) + image_bytes(model, limits.encoder_cache_tokens)
    spare = free - working - HEADROOM
    if spare < settings.block_size * model.footprint.token_bytes:
        raise UsageError(
            f"not enough memory: {size(free)} is free beside the weights, and the largest step "
            f"needs {size(working + HEADROOM)}; lower --max-num-seqs ({limits.max_num_seqs}) or "
            f"--max-num-batched-tokens ({limits.max_num_batched_tokens}), or add memory"
        )
    # A larger model earns a larger cache: as much as its decoder takes in 16 bits.
    wanted = max(GIB, 2 * model.parameters)
    return CacheBudget(min(wanted, spare // 2), spare)


def size_states(
    settings: Settings, state_bytes: int, limits: StepLimits, budget: CacheBudget
) -> tuple[int, StepLimits, CacheBudget]:
    """Slots for recurrent states, the limits that they allow, and what is left for the KV cache.

    States take a third of the memory at most. Snapshots are of use only while their blocks are
    cached, so they take no more than half as much as the KV cache does by default.
    """
    if not state_bytes:
        return 0, limits, budget
    room = budget.most // 3 // state_bytes
    if room < 2:
        raise UsageError(
            f"not enough memory: {size(budget.most)} is left for the caches, and this model's "
            f"recurrent layers need {size(6 * state_bytes)}"
        )
    seqs = min(limits.max_num_seqs, room - max(1, room // 4))
    if seqs < limits.max_num_seqs:
        log.info("Memory for recurrent states limits a batch to %d sequences", seqs)
    wanted = budget.default // 2 // state_bytes if settings.enable_prefix_caching else 0
    slots = min(room, seqs + max(1, min(wanted, SNAPSHOTS_PER_SEQUENCE * seqs)))
    left = budget.most - slots * state_bytes
    return slots, replace(limits, max_num_seqs=seqs), CacheBudget(min(budget.default, left), left)


def size_cache(
    settings: Settings, max_positions: int, token_bytes: int, budget: CacheBudget, seqs: int
) -> tuple[int, int]:
    """The number of blocks and the longest context. A flag that cannot be met is refused."""
    block_size, asked = settings.block_size, settings.kv_cache_memory_bytes
    block_bytes = block_size * token_bytes
    context = settings.max_model_len or max_positions
    context_blocks = -(-context // block_size)
    if asked is None:
        # More than every running sequence at full length could never be used.
        blocks = min(max(budget.default // block_bytes, 1), seqs * context_blocks)
        if settings.max_model_len:
            blocks = max(blocks, context_blocks)
        blocks = min(blocks, budget.most // block_bytes)
        if blocks < 1:
            raise UsageError("not enough memory: none is left for the KV cache")
    elif block_bytes <= asked <= budget.most:
        blocks = asked // block_bytes
        allowed = min(asked * SCALES_ALLOWANCE, budget.most)
        if settings.max_model_len and context_blocks * block_bytes <= allowed:
            blocks = max(blocks, context_blocks)
    else:
        raise UsageError(
            f"--kv-cache-memory-bytes {asked} is not possible here; "
            f"use from {block_bytes} (one block) to {budget.most} (the memory that is free)"
        )
    held = blocks * block_size
    if held < context and settings.max_model_len:
        needed = context_blocks * block_bytes
        other = f" or --kv-cache-memory-bytes {needed}" if needed <= budget.most else ""
        raise UsageError(
            f"--max-model-len {context} needs a KV cache of {size(needed)}, and there is "
            f"{size(blocks * block_bytes)}; use --max-model-len {held}{other}"
        )
    if held < context:
        log.info("The context is lowered from %d to %d tokens, what the cache holds", context, held)
    return blocks, min(held, context)


def size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / MIB:.1f} MiB"
