"""The grouped GEMMs of grouped.py, as persistent kernels for Hopper GPUs.

Each program stays on one multiprocessor, and works through tiles of 128 by 256. One group of warps
loads the operands into a ring (see rings.py), and runs ahead into the next tile. Two groups
multiply, each for 64 of the rows, and then apply the epilogue to their sums.

TMA cannot gather on Hopper, so it loads only the weights. The loading threads copy the rest
themselves. Widths must be multiples of 16, and a weight's depth a multiple of 64.
"""

from .gluon_names import (
    async_copy,
    async_gather,
    async_load,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from .grouped import (
    ENDS,
    FACTOR,
    NARROW,
    ORDER,
    X,
    activate,
    differentiate,
    load_projections,
    routing_weights,
    sources_of,
    tile_place,
)
from .rings import (
    ACCUMULATOR,
    SLOTS,
    VECTORS,
    new_ring,
    quarters,
    release,
    rounded,
    wait_until_empty,
    wait_until_full,
)
from .rules import options_in_use

SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
IN_EACH_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))
UPPER, LOWER = gl.constexpr(0), gl.constexpr(1)  # The multiplying groups.
REGISTERS = gl.constexpr(216)  # For each of their threads. The loading threads share the rest.


@gluon.jit
def down_from(first: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    return first + gl.arange(0, COUNT, gl.SliceLayout(1, VECTORS))[:, None]


@gluon.jit
def across_from(first: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    return first + gl.arange(0, COUNT, gl.SliceLayout(0, VECTORS))[None, :]


@gluon.jit
def allocate(DTYPE: gl.constexpr, LEFT: gl.constexpr, RIGHT: gl.constexpr) -> gl.tuple:
    """The operands' slots and their ring, and each multiplying group's two blocks for its epilogue.

    A slot is full once the copies of all 128 loading threads have landed, and one has arrived too.
    """
    left = gl.allocate_shared_memory(DTYPE, [SLOTS, LEFT[0], LEFT[1]], SHARED)
    right = gl.allocate_shared_memory(DTYPE, [SLOTS, RIGHT[0], RIGHT[1]], SHARED)
    upper = gl.allocate_shared_memory(DTYPE, [2, 64, 64], SHARED)
    lower = gl.allocate_shared_memory(DTYPE, [2, 64, 64], SHARED)
    return (left, right, new_ring(128 + 1, 2)), upper, lower


@gluon.jit
def multiply(
    operands: gl.tuple, turn: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr
) -> gl.tuple:
    """The group's rounded sums, in quarters. A slot's shape shows whether it is transposed."""
    left_slots, right_slots, ring = operands
    total = gl.zeros((64, 256), gl.float32, ACCUMULATOR)
    for step in range(steps):
        slot = wait_until_full(ring, turn + step)
        if left_slots.shape[1] == 128:
            left = left_slots.index(slot).slice(64 * GROUP, 64)
        else:
            left = left_slots.index(slot).slice(64 * GROUP, 64, 1).permute((1, 0))
        right = right_slots.index(slot)
        if right_slots.shape[1] == 256:
            right = right.permute((1, 0))
        total = warpgroup_mma(left, right, total, is_async=True)
        total = warpgroup_mma_wait(1, deps=(total,))  # Now the previous step is done.
        if step > 0:
            release(ring, turn + step - 1)
    total = warpgroup_mma_wait(0, deps=(total,))
    if steps > 0:
        release(ring, turn + steps - 1)
    return quarters(rounded(total, left_slots))


@gluon.jit
def piece_of(
    row: gl.tensor, column: gl.tensor, stop: gl.tensor, width: gl.tensor, PIECE: gl.constexpr
) -> gl.tuple:
    """An epilogue takes half of a quarter at a time. More would need too many registers."""
    rows, columns = down_from(row + PIECE % 2 * 32, 32), across_from(column + PIECE // 2 * 64, 64)
    return rows, columns, (rows < stop) & (columns < width)


@gluon.jit
def as_vectors(
    quarter: gl.tensor, block: gl.shared_memory_descriptor, PIECE: gl.constexpr
) -> gl.tensor:
    """A piece of the quarter, which passes through the block. The pieces must be taken in order."""
    if PIECE % 2 == 0:
        block.store(quarter)
    return block.slice(PIECE % 2 * 32, 32).load(VECTORS)


@gluon.jit
def store_sums(
    sums: gl.tuple,
    blocks: gl.shared_memory_descriptor,
    target: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    stop: gl.tensor,
    width: gl.tensor,
) -> None:
    for i in gl.static_range(8):
        rows, columns, exists = piece_of(row, column, stop, width, i)
        values = as_vectors(sums[i // 2], blocks.index(0), i)
        gl.store(target + rows.to(gl.int64) * width + columns, values, exists)


@gluon.jit
def first_cursor(ends: gl.tensor) -> gl.tuple:
    """A cursor is an expert, the number of its first tile, and where its rows start and stop."""
    zero = gl.to_tensor(0)
    return zero, zero, zero, gl.load(ends)


@gluon.jit
def find_tile(
    cursor: gl.tuple, index: gl.tensor, ends: gl.tensor, width: gl.tensor, SPAN: gl.constexpr
) -> gl.tuple:
    """Advance to this program's tile number `index`. Return the cursor and the tile's corner."""
    expert, earlier, start, stop = cursor
    tile, across = gl.program_id(0) + index * gl.num_programs(0), gl.cdiv(width, SPAN)
    while tile >= earlier + gl.cdiv(stop - start, 128) * across:
        earlier += gl.cdiv(stop - start, 128) * across
        expert += 1
        start, stop = stop, gl.load(ends + expert)
    down, right = tile_place(tile - earlier, gl.cdiv(stop - start, 128), across)
    return (expert, earlier, start, stop), start + down * 128, right * SPAN


@gluon.jit
def copy_factor(
    target: gl.shared_memory_descriptor,
    factor: gl.tensor,
    column: gl.tensor,
    first_rank: gl.tensor,
    width: gl.tensor,
    RANK: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    """One step of an expert's LoRA factor, which is transposed if the weight is."""
    SPAN: gl.constexpr = 256 // len(PARTS)
    for i in gl.static_range(len(PARTS)):
        if target.shape[0] == 64:
            ranks, columns = down_from(first_rank, 64), across_from(column, SPAN)
            places = ranks * (len(PARTS) * width) + columns + PARTS[i] * width
            part = target.slice(i * SPAN, SPAN, 1)
        else:
            ranks, columns = across_from(first_rank, 64), down_from(column, SPAN)
            places = (columns + PARTS[i] * width) * RANK + ranks
            part = target.slice(i * SPAN, SPAN)
        async_gather(part, factor + places, (ranks < RANK) & (columns < width))


@gluon.jit
def load_gemm(
    inputs: gl.tuple,
    weight: tma.tensor_descriptor,
    operands: gl.tuple,
    tiles: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    PARTS: gl.constexpr,
    CHOICES: gl.constexpr,
    RANK: gl.constexpr,
) -> None:
    """A tile has the same columns of each of the PARTS, which are gate's and up's halves or (0,).

    Columns past the width are loaded from whatever follows, and their sums are never used.
    """
    x_slots, weight_slots, ring = operands
    SPAN: gl.constexpr = 256 // len(PARTS)
    cursor, turn = first_cursor(inputs[ENDS]), gl.to_tensor(0)
    for index in range(tiles):
        cursor, row, column = find_tile(cursor, index, inputs[ENDS], width, SPAN)
        expert, rows = cursor[0], gl.minimum(down_from(row, 128), cursor[3] - 1)
        x = inputs[X] + sources_of(rows, inputs[ORDER], CHOICES) * depth + across_from(0, 64)
        if RANK:
            factor = inputs[FACTOR] + expert.to(gl.int64) * (len(PARTS) * RANK) * width
            for k in range(0, RANK, 64):
                slot, ranks = wait_until_empty(ring, turn), across_from(k, 64)
                narrow = inputs[NARROW] + rows.to(gl.int64) * RANK + ranks
                async_gather(x_slots.index(slot), narrow, ranks < RANK)
                copy_factor(weight_slots.index(slot), factor, column, k, width, RANK, PARTS)
                mbarrier.arrive(ring[0].index(slot), count=1)
                async_copy.mbarrier_arrive(ring[0].index(slot), increment_count=False)
                turn += 1
            # Otherwise the compiler puts a fence before each TMA load, which waits for our copies.
            fence_async_shared()
        for k in range(0, depth, 64):
            slot = wait_until_empty(ring, turn)
            full, target = ring[0].index(slot), weight_slots.index(slot)
            mbarrier.expect(full, 256 * 64 * 2)
            for i in gl.static_range(len(PARTS)):
                own = column + PARTS[i] * width
                if target.shape[0] == 64:
                    corner, part = (expert * depth + k, own), target.slice(i * SPAN, SPAN, 1)
                else:
                    corner, part = (
                        (expert * len(PARTS) * width + own, k),
                        target.slice(i * SPAN, SPAN),
                    )
                async_load(weight, [corner[0], corner[1]], full, part)
            async_gather(x_slots.index(slot), x + k)
            async_copy.mbarrier_arrive(full, increment_count=False)
            turn += 1


@gluon.jit
def compute_gemm(
    inputs: gl.tuple,
    outputs: gl.tuple,
    options: gl.tuple,
    operands: gl.tuple,
    blocks: gl.shared_memory_descriptor,
    tiles: gl.tensor,
    width: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
    FORMULA: gl.constexpr,
    UP_CLAMPED: gl.constexpr,
    HALVES: gl.constexpr,
    IS_BACKWARD: gl.constexpr,
) -> None:
    """An output may be the projection, because the thread that stores an element has loaded it."""
    SPAN: gl.constexpr = 256 if IS_BACKWARD else 256 // len(HALVES)
    cursor = first_cursor(inputs[ENDS])
    for index in range(tiles):
        cursor, row, column = find_tile(cursor, index, inputs[ENDS], width, SPAN)
        row, stop = row + 64 * GROUP, cursor[3]
        if FORMULA is not None:
            upper = routing_weights(inputs, down_from(row, 32), stop, IS_BACKWARD)
            weights = (upper, routing_weights(inputs, down_from(row + 32, 32), stop, IS_BACKWARD))
        sums = multiply(operands, index * steps, steps, GROUP)

        if FORMULA is None:
            store_sums(sums, blocks, outputs[0], row, column, stop, width)
        elif IS_BACKWARD:
            coming = load_projections(inputs, piece_of(row, column, stop, width, 0), width, HALVES)
            for i in gl.static_range(8):
                saved = coming
                if i < 7:
                    following = piece_of(row, column, stop, width, i + 1)
                    coming = load_projections(inputs, following, width, HALVES)
                differentiate(
                    as_vectors(sums[i // 2], blocks.index(0), i), saved, weights[i % 2],
                    piece_of(row, column, stop, width, i), column // 64 + i // 2, stop, width,
                    outputs, options, FORMULA, UP_CLAMPED, HALVES,
                )  # fmt: skip
        else:
            for i in gl.static_range(SPAN // 32):
                parts = ()  # type: gl.tuple
                for j in gl.static_range(len(HALVES)):
                    parts += (as_vectors(sums[2 * j + i // 2], blocks.index(j), i),)
                piece = piece_of(row, column, stop, width, i)
                activate(parts, weights[i % 2], piece, width, outputs, options, FORMULA, HALVES)


@gluon.jit(do_not_specialize=["experts"])
def grouped_gemm_on_hopper(
    inputs: gl.tuple,
    outputs: gl.tuple,
    weight: tma.tensor_descriptor,
    given_options: gl.tuple,
    OPTIONS_USED: gl.constexpr,
    FORMULA: gl.constexpr,
    UP_CLAMPED: gl.constexpr,
    HALVES: gl.constexpr,
    IS_BACKWARD: gl.constexpr,
    CHOICES: gl.constexpr,
    RANK: gl.constexpr,
    experts: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    TRANSPOSED: gl.constexpr,
) -> None:
    """As `grouped_gemm`. The descriptor sees all the weights as one matrix, in memory's order."""
    RIGHT: gl.constexpr = (64, 256) if TRANSPOSED else (256, 64)
    operands, upper, lower = allocate(weight.dtype, (128, 64), RIGHT)
    PARTS: gl.constexpr = (0,) if IS_BACKWARD else HALVES
    down = gl.to_tensor(0)
    for first in range(0, experts, 128):
        each = first + gl.arange(0, 128, IN_EACH_WARP)
        stops = gl.load(inputs[ENDS] + each, each < experts, 0)
        starts = gl.load(inputs[ENDS] + each - 1, (each > 0) & (each < experts), 0)
        down += gl.sum(gl.cdiv(stops - starts, 128))
    all_tiles = down * gl.cdiv(width, 256 // len(PARTS))
    tiles = gl.cdiv(all_tiles - gl.program_id(0), gl.num_programs(0))
    steps = depth // 64 + (RANK + 63) // 64
    options = options_in_use(given_options, OPTIONS_USED, gl.float32)
    gl.warp_specialize(
        [
            (load_gemm, (inputs, weight, operands, tiles, width, depth, PARTS, CHOICES, RANK)),
            (compute_gemm, (inputs, outputs, options, operands, upper, tiles, width, steps,
                            UPPER, FORMULA, UP_CLAMPED, HALVES, IS_BACKWARD)),
            (compute_gemm, (inputs, outputs, options, operands, lower, tiles, width, steps,
                            LOWER, FORMULA, UP_CLAMPED, HALVES, IS_BACKWARD)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )  # fmt: skip


@gluon.jit
def find_grad_tile(index: gl.tensor, ends: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    """The expert of this program's tile number `index`, its run of rows, and the tile's corner."""
    tile = gl.program_id(0) + index * gl.num_programs(0)
    down, across = gl.cdiv(sizes[0], 128), gl.cdiv(sizes[1], 256)
    expert = tile // (down * across)
    down, across = tile_place(tile % (down * across), down, across)
    first, stop = gl.load(ends + expert - 1, expert > 0, 0), gl.load(ends + expert)
    return expert, first, stop, (down * 128, across * 256)


@gluon.jit
def load_weight_grad(
    inputs: gl.tuple, operands: gl.tuple, tiles: gl.tensor, sizes: gl.tuple, CHOICES: gl.constexpr
) -> None:
    ring, turn = operands[2], gl.to_tensor(0)
    for index in range(tiles):
        _expert, first, stop, corner = find_grad_tile(index, inputs[ENDS], sizes)
        coming = gl.load(inputs[ORDER] + down_from(first, 64), down_from(first, 64) < stop, 0)
        for start in range(first, stop, 64):
            rows, slots = down_from(start, 64), coming
            coming = gl.load(inputs[ORDER] + rows + 64, rows + 64 < stop, 0)
            slot = wait_until_empty(ring, turn)
            for i in gl.static_range(2):
                sources = slots // CHOICES[i] if CHOICES[i] else rows
                columns = across_from(corner[i], operands[i].shape[2])
                pointers = inputs[i] + sources.to(gl.int64) * sizes[i] + columns
                async_gather(
                    operands[i].index(slot), pointers, (rows < stop) & (columns < sizes[i])
                )
            mbarrier.arrive(ring[0].index(slot), count=1)
            async_copy.mbarrier_arrive(ring[0].index(slot), increment_count=False)
            turn += 1


@gluon.jit
def compute_weight_grad(
    ends: gl.tensor,
    grad: gl.tensor,
    operands: gl.tuple,
    blocks: gl.shared_memory_descriptor,
    tiles: gl.tensor,
    sizes: gl.tuple,
    GROUP: gl.constexpr,
) -> None:
    turn = gl.to_tensor(0)
    for index in range(tiles):
        expert, first, stop, corner = find_grad_tile(index, ends, sizes)
        steps = gl.cdiv(stop - first, 64)
        sums = multiply(operands, turn, steps, GROUP)
        target = grad + expert.to(gl.int64) * sizes[0] * sizes[1]
        store_sums(sums, blocks, target, corner[0] + 64 * GROUP, corner[1], sizes[0], sizes[1])
        turn += steps


@gluon.jit(do_not_specialize=["experts"])
def grouped_weight_grad_on_hopper(
    inputs: gl.tuple,
    outputs: gl.tuple,
    CHOICES: gl.constexpr,
    height: gl.tensor,
    width: gl.tensor,
    experts: gl.tensor,
) -> None:
    """As `grouped_weight_grad`."""
    operands, upper, lower = allocate(outputs[0].dtype.element_ty, (64, 128), (64, 256))
    sizes, ends, grad = (height, width), inputs[ENDS], outputs[0]
    all_tiles = experts * gl.cdiv(height, 128) * gl.cdiv(width, 256)
    tiles = gl.cdiv(all_tiles - gl.program_id(0), gl.num_programs(0))
    gl.warp_specialize(
        [
            (load_weight_grad, (inputs, operands, tiles, sizes, CHOICES)),
            (compute_weight_grad, (ends, grad, operands, upper, tiles, sizes, UPPER)),
            (compute_weight_grad, (ends, grad, operands, lower, tiles, sizes, LOWER)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
