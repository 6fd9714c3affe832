"""A persistent GEMM for Hopper GPUs, whose epilogue is one of the rules in rules.py.

The GEMM is x @ weight.T, for one weight or for gate's and up's at once. Each program stays on
one multiprocessor and works through tiles of 128 rows. A tile has 256 columns of one weight, or the
same 128 columns of each of two. Its warps have two jobs:

- Two groups multiply, each for 64 of the rows. They round the result and hand it over, through
  shared memory, in blocks of 64 by 64. The second group also starts the loads of the operands.
- The finishing group applies the rule to each block and stores the results. Meanwhile the others
  have begun the next tile, which hides most of the epilogue's time if the GEMM is deep enough.

A LoRA adapter is a second, narrow GEMM, whose operands follow the first's as further steps.
To scale it, the sum is divided by the scaling before those steps, and multiplied by it afterwards.

Operands and blocks each travel through a ring (see rings.py).
"""

from .gluon_names import async_load, gl, gluon, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from .rings import VECTORS, new_ring, release, rounded, slot_of, wait_until_empty, wait_until_full
from .rules import options_in_use

SLOTS = gl.constexpr(4)  # Two rings of this length fill the shared memory.
BAND = gl.constexpr(16)  # Tiles go this far down before moving right, to share operands in L2.

# How a tile's sums are spread over a multiplying group.
ACCUMULATOR = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))  # VECTORS, in pairs.


@gluon.jit
def tile_corner(index: gl.tensor, sizes: gl.tuple, WEIGHTS: gl.constexpr) -> gl.tuple:
    """The first row and column of this program's tile number `index`, which need not exist."""
    COLUMNS: gl.constexpr = 256 // WEIGHTS
    tile = gl.program_id(0) + index * gl.num_programs(0)
    down, across = gl.cdiv(sizes[0], 128), gl.cdiv(sizes[1], COLUMNS)
    first, within = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = gl.maximum(gl.minimum(down - first, BAND), 1)
    return (first + within % height) * 128, within // height * COLUMNS


@gluon.jit
def start_loads(
    sources: gl.tuple,
    FIRST: gl.constexpr,
    corner: gl.tuple,
    starts: gl.tuple,
    operands: gl.tuple,
    slot: gl.tensor,
    TRANSPOSED: gl.constexpr,
) -> None:
    """Load from source FIRST, and from a weight after it for each of the `starts` along the depth.

    Past an edge the loads read 0, and also before one.
    """
    x_slots, weight_slots, ring = operands
    full, target = ring[0].index(slot), weight_slots.index(slot)
    COLUMNS: gl.constexpr = 256 // len(starts)
    async_load(sources[FIRST], [corner[0], starts[0]], full, x_slots.index(slot))
    for i in gl.static_range(len(starts)):
        weight = sources[FIRST + 1 + i]
        if TRANSPOSED:
            async_load(weight, [starts[i], corner[1]], full, target.slice(i * COLUMNS, COLUMNS, 1))
        else:
            async_load(weight, [corner[1], starts[i]], full, target.slice(i * COLUMNS, COLUMNS))


@gluon.jit
def load_operands(
    cursor: gl.tuple,
    sources: gl.tuple,
    operands: gl.tuple,
    sizes: gl.tuple,
    tiles: gl.tensor,
    WEIGHTS: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> gl.tuple:
    """Start the loads of one step, and return the cursor of the next."""
    turn, index, row, column, k = cursor
    ring, corner = operands[2], (row, column)
    if index < tiles:
        slot = wait_until_empty(ring, turn)
        mbarrier.expect(ring[0].index(slot), (128 + 256) * 64 * 2)
        starts = (k,) if WEIGHTS == 1 else (k, k)
        if len(sources) == 1 + WEIGHTS:  # noqa: SIM114  (Only this test is made while compiling.)
            start_loads(sources, 0, corner, starts, operands, slot, TRANSPOSED)
        elif k < sizes[3]:
            start_loads(sources, 0, corner, starts, operands, slot, TRANSPOSED)
        else:
            past = k - sizes[3]
            narrow = (past,) if WEIGHTS == 1 else (past, past - sizes[4])
            start_loads(sources, 1 + WEIGHTS, corner, narrow, operands, slot, TRANSPOSED)
    k += 64
    if k >= sizes[2]:
        index, k = index + 1, gl.to_tensor(0)
        row, column = tile_corner(index, sizes, WEIGHTS)
    return turn + 1, index, row, column, k


@gluon.jit
def quarters(total: gl.tensor) -> gl.tuple:
    """Four runs of 64 columns. They lie in the same threads' registers, so this is free."""
    left, right = gl.split(total.reshape(64, 2, 128).permute(0, 2, 1))
    first, second = gl.split(left.reshape(64, 2, 64).permute(0, 2, 1))
    third, fourth = gl.split(right.reshape(64, 2, 64).permute(0, 2, 1))
    return first, second, third, fourth


@gluon.jit
def load_biases(
    inputs: gl.tuple, column: gl.tensor, width: gl.tensor, BIASES: gl.constexpr, like: gl.tensor
) -> gl.tuple:
    """The bias of each quarter, or 0 for a weight that has none."""
    RUNS: gl.constexpr = 4 // len(BIASES)
    biases = ()  # type: gl.tuple
    for quarter in gl.static_range(4):
        if BIASES[quarter // RUNS]:
            start = column // 8 * 8 + quarter % RUNS * 64
            columns = start + gl.arange(0, 64, gl.SliceLayout(0, like.type.layout))
            bias = gl.load(inputs[BIASES[quarter // RUNS]] + columns, columns < width // 8 * 8)
            biases += (bias[None, :],)
        else:
            biases += (gl.to_tensor(-0.0),)  # The compiler removes x + -0, but not x + 0.
    return biases


@gluon.jit
def hand_over(pair: gl.tuple, blocks: gl.tuple, turn: gl.tensor) -> None:
    slots, ring = blocks
    for i in gl.static_range(2):
        slot = wait_until_empty(ring, turn + i)
        slots.index(slot).store(pair[i])
        mbarrier.arrive(ring[0].index(slot), count=1)


@gluon.jit
def multiply(
    inputs: gl.tuple,
    sources: gl.tuple,
    operands: gl.tuple,
    blocks: gl.tuple,
    sizes: gl.tuple,
    tiles: gl.tensor,
    scaling: gl.tuple,
    GROUP: gl.constexpr,
    BIASES: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> None:
    """A tile has eight blocks, and their ring has room for four. So each group hands over one pair
    at once, and holds the other in registers until it is halfway through the next tile."""
    WEIGHTS: gl.constexpr = len(BIASES)
    LOADS: gl.constexpr = GROUP == 1
    x_slots, weight_slots, ring = operands
    steps, zero = gl.maximum(gl.cdiv(sizes[2], 64), 1), gl.to_tensor(0)
    bounds = (0, sizes[3] // 64, steps) if len(scaling) else (0, steps)  # type: gl.tuple
    cursor = (zero, zero) + tile_corner(zero, sizes, WEIGHTS) + (zero,)
    if LOADS:
        for _step in range(SLOTS):
            cursor = load_operands(cursor, sources, operands, sizes, tiles, WEIGHTS, TRANSPOSED)
    blank = quarters(gl.zeros((64, 256), x_slots.dtype, ACCUMULATOR))[0]
    held = (blank, blank)
    for index in range(tiles):
        total = gl.zeros((64, 256), gl.float32, ACCUMULATOR)
        for run in gl.static_range(len(bounds) - 1):
            if run == 1:
                total = warpgroup_mma_wait(0, deps=(total,)) * (1 / scaling[0])
            for step in range(bounds[run], bounds[run + 1]):
                slot = wait_until_full(ring, index * steps + step)
                rows, weight = x_slots.index(slot).slice(64 * GROUP, 64), weight_slots.index(slot)
                if not TRANSPOSED:
                    weight = weight.permute((1, 0))
                total = warpgroup_mma(rows, weight, total, use_acc=step > 0, is_async=True)
                total = warpgroup_mma_wait(1, deps=(total,))  # Now the previous step is done.
                if step > 0:
                    release(ring, index * steps + step - 1)
                    if LOADS:
                        cursor = load_operands(
                            cursor, sources, operands, sizes, tiles, WEIGHTS, TRANSPOSED
                        )
                if (step == steps // 2) & (index > 0):
                    hand_over(held, blocks, 8 * index - 4 + 2 * GROUP)

        biases = load_biases(inputs, tile_corner(index, sizes, WEIGHTS)[1], sizes[1], BIASES, blank)
        total = warpgroup_mma_wait(0, deps=(total,))
        sums = quarters(total * scaling[0] if len(scaling) else total)
        done = ()  # type: gl.tuple
        for i in gl.static_range(4):
            done += (rounded(sums[i] + biases[i].to(gl.float32), blank),)
        release(ring, (index + 1) * steps - 1)
        if LOADS:
            cursor = load_operands(cursor, sources, operands, sizes, tiles, WEIGHTS, TRANSPOSED)
        # With two weights, a pair is the same columns of gate and up.
        hand_over((done[0], done[WEIGHTS]), blocks, 8 * index + 2 * GROUP)
        held = (done[3 - WEIGHTS], done[3])
    hand_over(held, blocks, 8 * tiles - 4 + 2 * GROUP)


@gluon.jit
def corner_after(
    corner: gl.tuple, turn: gl.tensor, sizes: gl.tuple, WEIGHTS: gl.constexpr
) -> gl.tuple:
    """The corner of that turn's block, given the one before.

    The three lowest bits of a turn are its place in a pair, its group, and its pair.
    """
    row, column = corner[0] & -128, corner[1] & -(256 // WEIGHTS)
    if turn & 7 == 0:  # Its divisions would delay the loads of every block.
        row, column = tile_corner(turn // 8, sizes, WEIGHTS)
    return row + (turn & 2) * 32, column + ((turn & 4) * 32 + (turn & 1) * 64) // WEIGHTS


@gluon.jit
def locate(
    tensor: gl.tensor,
    stride: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    sizes: gl.tuple,
    LAYOUT: gl.constexpr,
) -> gl.tuple:
    """The pointers to half a block, and a mask of those that exist. They may point to words.

    Each `// 8 * RUN` also shows the compiler that it may access 8 elements at once.
    """
    RUN: gl.constexpr = 128 // tensor.dtype.element_ty.primitive_bitwidth
    rows = gl.arange(0, 32, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, 8 * RUN, gl.SliceLayout(0, LAYOUT))[None, :]
    start = tensor + row.to(gl.int64) * (stride // 8 * RUN) + column // 8 * RUN
    mask = (rows < sizes[0] - row) & (columns // RUN < (sizes[1] - column) // 8)
    return start + (rows * (stride // 8) * RUN + columns), mask


@gluon.jit
def start_loading(
    saved: gl.tuple, stride: gl.tensor, corner: gl.tuple, sizes: gl.tuple
) -> gl.tuple:
    """The upper half of a block from each saved tensor, and then the lower half from each.

    They come as words of two elements, or the compiler would unpack them, and so wait, at once.
    """
    halves = ()  # type: gl.tuple
    for half in gl.static_range(2):
        for i in gl.static_range(len(saved)):
            words = saved[i].to(gl.pointer_type(gl.int32))
            at, mask = locate(words, stride, corner[0] + 32 * half, corner[1], sizes, WORDS)
            halves += (gl.load(at, mask, eviction_policy="evict_first"),)
    return halves


@gluon.jit
def finish_loading(halves: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    """The elements of those words. This waits for their loads here, before any others start.

    A warp cannot wait for its older loads alone, so a later first use would wait for the new ones.
    The program's second index is 0. The assembler does not know that, and so keeps this use.
    """
    COPY: gl.constexpr = "{ .reg .b32 zero; mov.b32 zero, %ctaid.y; xor.b32 $0, $1, zero; }"
    loaded = ()  # type: gl.tuple
    for i in gl.static_range(len(halves)):
        words = gl.inline_asm_elementwise(COPY, "=r,r", [halves[i]], gl.int32, False, 1)
        bits = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape(32, 64)
        loaded += (gl.convert_layout(bits, VECTORS, assert_trivial=True).to(DTYPE, bitcast=True),)
    return loaded


@gluon.jit
def finish(
    saved: gl.tuple,
    outputs: gl.tuple,
    stride: gl.tensor,
    blocks: gl.tuple,
    sizes: gl.tuple,
    tiles: gl.tensor,
    options: gl.tuple,
    RULE: gl.constexpr,
    RULE_ARGUMENT: gl.constexpr,
    FORMULA: gl.constexpr,
    STORED: gl.constexpr,
    HIDDEN: gl.constexpr,
    WEIGHTS: gl.constexpr,
) -> None:
    """An output may be a saved tensor, because the thread that stores an element has loaded it."""
    slots, ring = blocks
    next_corner = tile_corner(gl.to_tensor(0), sizes, WEIGHTS)
    next_saved = start_loading(saved, stride, next_corner, sizes)
    for turn in range(0, 8 * tiles, WEIGHTS):
        row, column = next_corner
        loaded = finish_loading(next_saved, slots.dtype)
        next_corner = corner_after(next_corner, turn + WEIGHTS, sizes, WEIGHTS)
        next_saved = start_loading(saved, stride, next_corner, sizes)
        for i in gl.static_range(WEIGHTS):
            wait_until_full(ring, turn + i)
        for half in gl.static_range(2):  # A whole block at once would need too many registers.
            narrow = ()  # type: gl.tuple
            for i in gl.static_range(len(saved)):
                narrow += (loaded[half * len(saved) + i],)
            for i in gl.static_range(WEIGHTS):
                narrow += (slots.index(slot_of(ring, turn + i)).slice(32 * half, 32).load(VECTORS),)
            if half == 1:
                for i in gl.static_range(WEIGHTS):
                    release(ring, turn + i)
            wide = ()  # type: gl.tuple
            for i in gl.static_range(len(narrow)):
                wide += (narrow[i].to(gl.float32),)
            results = RULE(wide, options, FORMULA, RULE_ARGUMENT) + narrow
            for i in gl.static_range(len(outputs)):
                own_stride = sizes[1] if STORED[i] == HIDDEN else stride
                at, mask = locate(outputs[i], own_stride, row + 32 * half, column, sizes, VECTORS)
                gl.store(
                    at, results[STORED[i]].to(slots.dtype), mask, eviction_policy="evict_first"
                )


@gluon.jit(do_not_specialize=["tokens", "width", "depth", "rank", "second_start", "stride"])
def gemm_with_epilogue(
    inputs: gl.tuple,
    outputs: gl.tuple,
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    third: tma.tensor_descriptor,
    fourth: tma.tensor_descriptor,
    fifth: tma.tensor_descriptor,
    sixth: tma.tensor_descriptor,
    tokens: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    rank: gl.tensor,
    second_start: gl.tensor,
    stride: gl.tensor,
    scaling: gl.tensor,
    given_options: gl.tuple,
    OPTIONS_USED: gl.constexpr,
    RULE: gl.constexpr,
    RULE_ARGUMENT: gl.constexpr,
    FORMULA: gl.constexpr,
    SAVED: gl.constexpr,
    STORED: gl.constexpr,
    HIDDEN: gl.constexpr,
    BIASES: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """Apply RULE to the last SAVED inputs, followed by the rounded result for each weight.

    - The descriptors are of x and each weight, and then of any adapters' operands. The rest are
      None. x is [tokens, depth], and a weight is [width, depth], or [depth, width] if TRANSPOSED.
    - The adapters have a left operand of [tokens, rank], and a factor for each weight. The first
      factor takes its leading columns, and the second those from `second_start` on. Their term is
      multiplied by `scaling`, unless that is None.
    - BIASES has, for each weight, the index of its bias among the inputs, or 0 for none.
    - The results are the rule's own, and then its inputs. Output i gets result STORED[i].
    - Each multiplying thread gets REGISTERS, and the finishing threads share what is left.
    - The rows of result HIDDEN are dense. All others, and the saved inputs, have `stride`.
    """
    sources = (x, weight)  # type: gl.tuple
    if third is not None:
        sources += (third,)
    if fourth is not None:
        sources += (fourth,)
    if fifth is not None:
        sources += (fifth, sixth)
    saved = ()  # type: gl.tuple
    for i in gl.static_range(len(inputs) - SAVED, len(inputs)):
        saved += (inputs[i],)
    WEIGHTS: gl.constexpr = len(BIASES)
    sizes = (tokens, width, depth)  # type: gl.tuple
    if len(sources) > 1 + WEIGHTS:  # The depth of both GEMMs, and where the second begins.
        sizes = (
            tokens,
            width,
            gl.cdiv(depth, 64) * 64 + rank,
            gl.cdiv(depth, 64) * 64,
            second_start,
        )
    all_tiles = gl.cdiv(tokens, 128) * gl.cdiv(width, 256 // WEIGHTS)
    tiles = gl.cdiv(all_tiles - gl.program_id(0), gl.num_programs(0))
    scalings = () if scaling is None else (scaling,)
    options = options_in_use(given_options, OPTIONS_USED, gl.float32)

    x_slots = gl.allocate_shared_memory(x.dtype, [SLOTS, 128, 64], x.layout)
    if TRANSPOSED:
        weight_slots = gl.allocate_shared_memory(x.dtype, [SLOTS, 64, 256], x.layout)
    else:
        weight_slots = gl.allocate_shared_memory(x.dtype, [SLOTS, 256, 64], x.layout)
    operands = (x_slots, weight_slots, new_ring(SLOTS, 1, 2))
    blocks = (gl.allocate_shared_memory(x.dtype, [SLOTS, 64, 64], x.layout), new_ring(SLOTS, 1, 1))

    UPPER: gl.constexpr = 0
    LOWER: gl.constexpr = 1
    gl.warp_specialize(
        [
            (finish, (saved, outputs, stride, blocks, sizes, tiles, options,
                      RULE, RULE_ARGUMENT, FORMULA, STORED, HIDDEN, WEIGHTS)),
            (multiply, (inputs, sources, operands, blocks, sizes, tiles, scalings,
                        UPPER, BIASES, TRANSPOSED)),
            (multiply, (inputs, sources, operands, blocks, sizes, tiles, scalings,
                        LOWER, BIASES, TRANSPOSED)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )  # fmt: skip
