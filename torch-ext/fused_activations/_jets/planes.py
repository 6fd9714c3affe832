"""Which derivatives a jet carries, and Leibniz's rule for them. Every other rule is built on that.

An index names one derivative by its sorted coordinates: () is the value, and (0, 1, 1) is ∂₀∂₁².
In an index, OUTER stands for every coordinate in turn, and INNER for every one from OUTER on. So
(OUTER,) is all the slopes and (OUTER, INNER) is a Hessian's triangle. Those run as loops, and their
code does not grow with the number of coordinates.
"""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

from .._core.portable import portable
from .._host.dynamo import remembered

OUTER, INNER = -1, -2
UNWEIGHTED = -1

Index = tuple[int, ...]
# Each term is (an index, an integer multiple, a weight's position in the weights or UNWEIGHTED).
# A term that loops has a weight for each of its derivatives, from that position on.
Sum = tuple[tuple[Index, int, int], ...]

# A place in a stack of planes or of weights is (a position, how the loops move on from there).
Place = tuple[int, int]
FIXED, BY_OUTER, BY_INNER, BY_PAIR = range(4)
VALUE: Place = (0, FIXED)


@portable
class Planes(NamedTuple):
    """A jet has a plane for each derivative in `indices`, and then one for each of `sums`.

    The value comes first. A plane's `splits` name only planes before it.
    """

    coordinates: int
    indices: tuple[Index, ...]
    sums: tuple[Sum, ...]
    total: int
    order: int
    is_weighted: bool


def planes_of(coordinates: int, indices: tuple[Index, ...], sums: tuple[Sum, ...]) -> Planes:
    return Planes(coordinates, indices, sums, *_summary(coordinates, indices, sums))


@remembered
def _summary(count: int, indices: tuple[Index, ...], sums: tuple[Sum, ...]) -> tuple[Any, ...]:
    terms = [term for own in sums for term in own]
    total = sum(extent(stepping(index), count) for index in indices) + len(sums)
    order = max(map(len, [*indices, *[index for index, _, _ in terms]]))
    return total, order, any(weight != UNWEIGHTED for _, _, weight in terms)


def stepping(index: Index) -> int:
    return BY_OUTER * (OUTER in index) + BY_INNER * (INNER in index)


def extent(step: int, coordinates: int) -> int:
    """How many planes a place covers."""
    return [1, coordinates, coordinates, coordinates * (coordinates + 1) // 2][step]


def pair_position(low: Any, high: Any, coordinates: int) -> Any:
    """The position of ∂_low·∂_high in a triangle, row by row. They may be tensors."""
    return low * (2 * coordinates - 1 - low) // 2 + high


def span(place: Place, coordinates: int, outer: int | None) -> tuple[int, int]:
    """A place's first position and end, for one value of OUTER, or for all if that is None."""
    start, step = place
    if outer is None or step == FIXED:
        return start, start + extent(step, coordinates)
    start += pair_position(outer, outer, coordinates) if step == BY_PAIR else outer
    return start, start + (1 if step == BY_OUTER else coordinates - outer)


def halves(index: Index) -> Counter[tuple[Index, Index]]:
    """The ways to share a derivative out between two factors, so that each gets some of it."""
    return Counter(
        (tuple(index[k] for k in left), tuple(c for k, c in enumerate(index) if k not in left))
        for size in range(1, len(index))
        for left in combinations(range(len(index)), size)
    )


def cofactor(terms: Sum, coordinate: int) -> Sum:
    """The sum of third derivatives that a slope meets in Leibniz's rule for these terms."""
    return tuple(
        (right, multiple * ways, weight)
        for index, multiple, weight in terms
        for (left, right), ways in halves(index).items()
        if left == (coordinate,) and len(right) == 3
    )


def blocks(planes: Planes) -> dict[Place, Sum]:
    """What each place holds. If there is an inner loop, the slopes are there for it as well."""
    found: dict[Place, Sum] = {}
    position = 0
    for index in planes.indices:
        found[position, stepping(index)] = ((index, 1, UNWEIGHTED),)
        position += extent(stepping(index), planes.coordinates)
    found.update({(position + k, FIXED): terms for k, terms in enumerate(planes.sums)})
    if any(INNER in index for terms in found.values() for index, _, _ in terms):
        found[1, BY_INNER] = (((INNER,), 1, UNWEIGHTED),)
    return found


class Split(NamedTuple):
    """A term of the plane of a product a·b: multiple · weight · a[left] · b[right]."""

    multiple: int
    weight: Place | None
    left: Place
    right: Place
    share: float  # The part of the derivative's order that is on the left.


@lru_cache(maxsize=256)
def splits(planes: Planes) -> dict[Place, list[Split]]:
    """Leibniz's rule: (a·b)[p] is a[p]·b[VALUE] + a[VALUE]·b[p] and the splits of p."""
    places = {terms: place for place, terms in blocks(planes).items()}

    def of(terms: Sum) -> list[Split]:
        found, grouped = [], []
        for coordinate in sorted({c for index, _, _ in terms if len(index) == 4 for c in index}):
            if third := places.get(cofactor(terms, coordinate)):
                slope = places[(((coordinate,), 1, UNWEIGHTED),)]
                found += [Split(1, None, slope, third, 0.25), Split(1, None, third, slope, 0.75)]
                grouped.append((coordinate,))
        for index, multiple, position in terms:
            weight = None if position == UNWEIGHTED else (position, stepping(index))
            for pair, ways in halves(index).items():
                if len(index) < 4 or not any(half in grouped for half in pair):
                    left, right = (places[((half, 1, UNWEIGHTED),)] for half in pair)
                    share = len(pair[0]) / len(index)
                    found.append(Split(multiple * ways, weight, left, right, share))
        return found

    return {place: of(terms) for place, terms in blocks(planes).items()}


def splits_by_span(planes: Planes) -> tuple[Any, ...]:
    """`splits` for code on tensors: (a span of planes, its splits with spans in place of places).

    The spans cover the planes in order. A span of one plane pairs with each plane of a longer one,
    and if it is the result's, it gets the sum.
    """
    return _spans(planes.coordinates, planes.indices, planes.sums)


@remembered
def _spans(count: int, indices: tuple[Index, ...], sums: tuple[Sum, ...]) -> tuple[Any, ...]:
    found: dict[Any, tuple[Any, ...]] = {}
    for place, own in splits(planes_of(count, indices, sums)).items():
        if not own:
            found[span(place, count, None)] = ()
        for multiple, *places, share in own:
            for outer in range(count) if (1, BY_INNER) in places else [None]:
                target, *spans = (p and span(p, count, outer) for p in (place, *places))
                found[target] = (*found.get(target, ()), (multiple, *spans, share))
    return tuple(sorted(found.items()))
