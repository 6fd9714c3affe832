"""What the Hopper kernels share: above all, rings of slots in shared memory.

Tiles travel from one group of warps to another through a ring, in numbered turns. It has two
barriers for each slot, which signal that the slot is full and that it is empty again.
"""

from .gluon_names import gl, gluon, mbarrier

SLOTS = gl.constexpr(4)

# How a group's sums are spread over its threads, and a tile that they access 8 elements at a time.
ACCUMULATOR = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
VECTORS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def new_ring(WRITERS: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=WRITERS)
        mbarrier.init(empty.index(slot), count=READERS)
    return full, empty


@gluon.jit
def slot_of(turn: gl.tensor) -> gl.tensor:
    return turn & (SLOTS - 1)


@gluon.jit
def wait_until_empty(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    """Returns the turn's slot. In the first round every slot counts as empty."""
    mbarrier.wait(ring[1].index(slot_of(turn)), ((turn & SLOTS) == 0).to(gl.int32))
    return slot_of(turn)


@gluon.jit
def wait_until_full(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring[0].index(slot_of(turn)), ((turn & SLOTS) != 0).to(gl.int32))
    return slot_of(turn)


@gluon.jit
def release(ring: gl.tuple, turn: gl.tensor) -> None:
    mbarrier.arrive(ring[1].index(slot_of(turn)), count=1)


@gluon.jit
def quarters(total: gl.tensor) -> gl.tuple:
    """Four runs of 64 columns. They lie in the same threads' registers, so this is free."""
    left, right = gl.split(total.reshape(64, 2, 128).permute(0, 2, 1))
    first, second = gl.split(left.reshape(64, 2, 64).permute(0, 2, 1))
    third, fourth = gl.split(right.reshape(64, 2, 64).permute(0, 2, 1))
    return first, second, third, fourth


@gluon.jit
def rounded(block: gl.tensor, like: gl.tensor) -> gl.tensor:
    """The opaque move pins the rounding here. If it sank into the next tile's loop, the assembler
    would see the accumulator being read there, and would stop overlapping the multiplications."""
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [block.to(like.dtype)], like.dtype, is_pure=False, pack=2
    )
