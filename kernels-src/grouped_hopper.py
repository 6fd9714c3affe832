"""The grouped GEMMs of grouped.py, as persistent kernels for Hopper GPUs.

Each program stays on one multiprocessor, and works through tiles of 128 rows. One group of warps
loads the operands into a ring (see rings.py), and runs ahead into the next tile. Two groups
multiply, and then apply the epilogue to their sums. They do that in one of two ways:

- Cooperatively, on tiles of 256 columns, each for 64 of the rows. TMA cannot gather on Hopper, so
  the loading threads copy such an operand themselves, and keep up only with tiles this wide.
- In ping-pong, on alternate tiles of 128 columns, where nothing is gathered. One group's epilogue
  is then hidden behind the other's multiplications.

Widths must be multiples of 16, and a weight's depth a multiple of 64.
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
    runs_of,
    sources_of,
    tile_place,
)
from .rings import VECTORS, new_ring, release, rounded, wait_until_empty, wait_until_full
from .rules import options_in_use

SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
IN_EACH_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # The multiplying groups.
REGISTERS = gl.constexpr(216)  # For each of their threads. The loading threads share the rest.


@gluon.jit
def down_from(first: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    return first + gl.arange(0, COUNT, gl.SliceLayout(1, VECTORS))[:, None]


@gluon.jit
def across_from(first: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    return first + gl.arange(0, COUNT, gl.SliceLayout(0, VECTORS))[None, :]


@gluon.jit
def allocate(DTYPE: gl.constexpr, LEFT: gl.constexpr, RIGHT: gl.constexpr) -> gl.tuple:
    """The operands' slots with their ring and a baton, and two blocks for each group's epilogue.

    A slot is full once the copies of all 128 loading threads have landed, and one has arrived too.
    """
    READERS: gl.constexpr = RIGHT[0] * RIGHT[1] // (128 * 64)
    SLOTS: gl.constexpr = 4 if READERS == 2 else 6
    left = gl.allocate_shared_memory(DTYPE, [SLOTS, LEFT[0], LEFT[1]], SHARED)
    right = gl.allocate_shared_memory(DTYPE, [SLOTS, RIGHT[0], RIGHT[1]], SHARED)
    first = gl.allocate_shared_memory(DTYPE, [2, 64, 64], SHARED)
    second = gl.allocate_shared_memory(DTYPE, [2, 64, 64], SHARED)
    return (left, right, new_ring(SLOTS, 128 + 1, READERS), new_ring(1, 1, 1)), first, second


@gluon.jit
def multiply(
    operands: gl.tuple, index: gl.tensor, turn: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr
) -> gl.tuple:
    """The group's rounded sums for tile number `index`, as four quarters of 64 by 64, by rows.

    A slot's shape shows whether it is transposed. In ping-pong the groups pass a baton, because a
    barrier's parity could not tell a turn from one that is two rounds earlier.
    """
    left_slots, right_slots, ring, baton = operands
    COLUMNS: gl.constexpr = right_slots.shape[1] * right_slots.shape[2] // 64
    BLOCKS: gl.constexpr = 256 // COLUMNS  # A group has so many blocks of 64 rows.
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    totals = ()  # type: gl.tuple
    for _block in gl.static_range(BLOCKS):
        totals += (gl.zeros((64, COLUMNS), gl.float32, LAYOUT),)
    if BLOCKS == 2:
        wait_until_empty(baton, index)
    for step in range(steps):
        slot = wait_until_full(ring, turn + step)
        right = right_slots.index(slot)
        if right.shape[1] == 64:
            right = right.permute((1, 0))
        pending = ()  # type: gl.tuple
        for block in gl.static_range(BLOCKS):
            left = left_slots.index(slot)
            if left.shape[1] == 64:
                left = left.slice(64 * (block if BLOCKS == 2 else GROUP), 64)
            else:
                left = left.slice(64 * GROUP, 64, 1).permute((1, 0))
            pending += (warpgroup_mma(left, right, totals[block], is_async=True),)
        totals = wait_for(pending, BLOCKS)  # Now the previous step is done.
        if step > 0:
            release(ring, turn + step - 1)
    if BLOCKS == 2:
        release(baton, index)
    totals = wait_for(totals, 0)
    if steps > 0:
        release(ring, turn + steps - 1)
    sums = ()  # type: gl.tuple
    for block in gl.static_range(BLOCKS):
        sums += runs_of(rounded(totals[block], left_slots))
    return sums


@gluon.jit
def wait_for(totals: gl.tuple, OUTSTANDING: gl.constexpr) -> gl.tuple:
    done = warpgroup_mma_wait(OUTSTANDING, deps=totals)
    return (done,) if len(totals) == 1 else done


@gluon.jit
def piece_of(row: gl.tensor, column: gl.tensor, stop: gl.tensor, width: gl.tensor) -> gl.tuple:
    """An epilogue takes half of a quarter at a time. More would need too many registers."""
    rows, columns = down_from(row, 32), across_from(column, 64)
    return rows, columns, (rows < stop) & (columns < width)


@gluon.jit
def as_vectors(
    quarter: gl.tensor, block: gl.shared_memory_descriptor, HALF: gl.constexpr
) -> gl.tensor:
    """Half of the quarter, which passes through the block. The upper half must be taken first."""
    if HALF == 0:
        block.store(quarter)
    return block.slice(32 * HALF, 32).load(VECTORS)


@gluon.jit
def store_sums(
    sums: gl.tuple,
    blocks: gl.shared_memory_descriptor,
    target: gl.tensor,
    corner: gl.tuple,
    stop: gl.tensor,
    width: gl.tensor,
    ACROSS: gl.constexpr,
) -> None:
    """ACROSS quarters lie side by side."""
    for i in gl.static_range(4):
        for half in gl.static_range(2):
            row, column = corner[0] + i // ACROSS * 64 + 32 * half, corner[1] + i % ACROSS * 64
            rows, columns, exists = piece_of(row, column, stop, width)
            values = as_vectors(sums[i], blocks.index(0), half)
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
    SPAN: gl.constexpr = target.shape[0] * target.shape[1] // 64 // len(PARTS)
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
    descriptors: gl.tuple,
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
    x_slots, weight_slots, ring, _baton = operands
    SPAN: gl.constexpr = (256 if CHOICES else 128) // len(PARTS)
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
            mbarrier.expect(full, 256 * 64 * 2)  # The weight's bytes, and x's if not gathered.
            for i in gl.static_range(len(PARTS)):
                own = column + PARTS[i] * width
                if target.shape[0] == 64:
                    corner, part = (expert * depth + k, own), target.slice(i * SPAN, SPAN, 1)
                else:
                    corner, part = (
                        (expert * len(PARTS) * width + own, k),
                        target.slice(i * SPAN, SPAN),
                    )
                async_load(descriptors[0], [corner[0], corner[1]], full, part)
            if CHOICES:
                async_gather(x_slots.index(slot), x + k)
            else:
                async_load(descriptors[1], [row, k], full, x_slots.index(slot))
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
    COLUMNS: gl.constexpr = operands[1].shape[1] * operands[1].shape[2] // 64
    SPAN: gl.constexpr = COLUMNS if IS_BACKWARD else COLUMNS // len(HALVES)
    IS_PING_PONG: gl.constexpr = COLUMNS == 128
    cursor = first_cursor(inputs[ENDS])
    for index in range(GROUP if IS_PING_PONG else 0, tiles, 2 if IS_PING_PONG else 1):
        cursor, row, column = find_tile(cursor, index, inputs[ENDS], width, SPAN)
        row, stop = row + (0 if IS_PING_PONG else 64 * GROUP), cursor[3]
        if FORMULA is not None:
            upper = routing_weights(inputs, down_from(row, 32), stop, IS_BACKWARD)
            weights = (upper, routing_weights(inputs, down_from(row + 32, 32), stop, IS_BACKWARD))
        sums = multiply(operands, index, index * steps, steps, GROUP)

        if FORMULA is None:
            store_sums(sums, blocks, outputs[0], (row, column), stop, width, COLUMNS // 64)
        elif IS_BACKWARD:
            coming = load_projections(inputs, piece_of(row, column, stop, width), width, HALVES)
            # Unrolled, this loop would not fit the instruction cache.
            for quarter in range(4):
                left, limits = column + 64 * quarter, (stop, gl.where(quarter < 3, stop, 0))
                for half in gl.static_range(2):
                    piece = piece_of(row + 32 * (1 - half), left + 64 * half, limits[half], width)
                    saved, coming = coming, load_projections(inputs, piece, width, HALVES)
                    differentiate(
                        as_vectors(sums[0], blocks.index(0), half), saved, weights[half],
                        piece_of(row + 32 * half, left, stop, width), left // 64, stop, width,
                        outputs, options, FORMULA, UP_CLAMPED, HALVES,
                    )  # fmt: skip
                sums = (sums[1], sums[2], sums[3], sums[3])
        else:
            for i in gl.static_range(SPAN // 64):
                for half in gl.static_range(2):
                    parts = ()  # type: gl.tuple
                    for j in gl.static_range(len(HALVES)):
                        parts += (as_vectors(sums[2 * j + i], blocks.index(j), half),)
                    piece = piece_of(row + 32 * half, column + 64 * i, stop, width)
                    activate(parts, weights[half], piece, width, outputs, options, FORMULA, HALVES)


@gluon.jit(do_not_specialize=["experts"])
def grouped_gemm_on_hopper(
    inputs: gl.tuple,
    outputs: gl.tuple,
    weight: tma.tensor_descriptor,
    x: tma.tensor_descriptor,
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
    """As `grouped_gemm`, but an epilogue needs a gathered x. The descriptor of that one is None.

    The weight's descriptor sees the whole stack as one matrix, in memory's order.
    """
    COLUMNS: gl.constexpr = 256 if CHOICES else 128
    RIGHT: gl.constexpr = (64, COLUMNS) if TRANSPOSED else (COLUMNS, 64)
    operands, first, second = allocate(weight.dtype, (128, 64), RIGHT)
    descriptors = (weight,) if CHOICES else (weight, x)
    PARTS: gl.constexpr = (0,) if IS_BACKWARD else HALVES
    down = gl.to_tensor(0)
    for start in range(0, experts, 128):
        each = start + gl.arange(0, 128, IN_EACH_WARP)
        stops = gl.load(inputs[ENDS] + each, each < experts, 0)
        starts = gl.load(inputs[ENDS] + each - 1, (each > 0) & (each < experts), 0)
        down += gl.sum(gl.cdiv(stops - starts, 128))
    all_tiles = down * gl.cdiv(width, COLUMNS // len(PARTS))
    tiles = gl.cdiv(all_tiles - gl.program_id(0), gl.num_programs(0))
    steps = depth // 64 + (RANK + 63) // 64
    options = options_in_use(given_options, OPTIONS_USED, gl.float32)
    gl.warp_specialize(
        [
            (load_gemm, (inputs, descriptors, operands, tiles, width, depth, PARTS, CHOICES, RANK)),
            (compute_gemm, (inputs, outputs, options, operands, first, tiles, width, steps,
                            FIRST, FORMULA, UP_CLAMPED, HALVES, IS_BACKWARD)),
            (compute_gemm, (inputs, outputs, options, operands, second, tiles, width, steps,
                            SECOND, FORMULA, UP_CLAMPED, HALVES, IS_BACKWARD)),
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
        sums = multiply(operands, index, turn, steps, GROUP)
        target = grad + expert.to(gl.int64) * sizes[0] * sizes[1]
        store_sums(sums, blocks, target, (corner[0] + 64 * GROUP, corner[1]), sizes[0], sizes[1], 4)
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
    operands, first, second = allocate(outputs[0].dtype.element_ty, (64, 128), (64, 256))
    sizes, ends, grad = (height, width), inputs[ENDS], outputs[0]
    all_tiles = experts * gl.cdiv(height, 128) * gl.cdiv(width, 256)
    tiles = gl.cdiv(all_tiles - gl.program_id(0), gl.num_programs(0))
    gl.warp_specialize(
        [
            (load_weight_grad, (inputs, operands, tiles, sizes, CHOICES)),
            (compute_weight_grad, (ends, grad, operands, first, tiles, sizes, FIRST)),
            (compute_weight_grad, (ends, grad, operands, second, tiles, sizes, SECOND)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
