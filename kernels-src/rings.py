"""What the Hopper kernels share: above all, rings of slots in shared memory.

Tiles travel from one group of warps to another through a ring, in numbered turns. It has two
barriers for each slot, which signal that the slot is full and that it is empty again.
"""

from .gluon_names import gl, gluon, mbarrier

# How a tile is spread over a group's threads, so that each accesses 8 elements at a time.
VECTORS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def new_ring(SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=WRITERS)
        mbarrier.init(empty.index(slot), count=READERS)
    return full, empty


@gluon.jit
def slot_of(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    return (turn.to(gl.uint32) % ring[0].shape[0]).to(gl.int32)


@gluon.jit
def parity_of(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    """Whether the ring has gone round an odd number of times before that turn."""
    return (turn.to(gl.uint32) // ring[0].shape[0] & 1).to(gl.int32)


@gluon.jit
def wait_until_empty(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    """Returns the turn's slot. In the first round every slot counts as empty."""
    mbarrier.wait(ring[1].index(slot_of(ring, turn)), parity_of(ring, turn) ^ 1)
    return slot_of(ring, turn)


@gluon.jit
def wait_until_full(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring[0].index(slot_of(ring, turn)), parity_of(ring, turn))
    return slot_of(ring, turn)


@gluon.jit
def release(ring: gl.tuple, turn: gl.tensor) -> None:
    mbarrier.arrive(ring[1].index(slot_of(ring, turn)), count=1)


@gluon.jit
def rounded(block: gl.tensor, like: gl.tensor) -> gl.tensor:
    """The opaque move pins the rounding here. If it sank into the next tile's loop, the assembler
    would see the accumulator being read there, and would stop overlapping the multiplications."""
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [block.to(like.dtype)], like.dtype, is_pure=False, pack=2
    )
