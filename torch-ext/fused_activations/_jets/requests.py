"""Chooses the fewest planes that answer a call of `partials`."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

from .._host.dynamo import own_tuples, remembered
from .planes import (
    BY_PAIR,
    INNER,
    OUTER,
    UNWEIGHTED,
    Index,
    Sum,
    cofactor,
    extent,
    halves,
    planes_of,
)

MOST_UNROLLED = 8  # With more coordinates than this, the planes run as loops if they can.
_MOST_INDICES = 2**14  # Each takes its own code.

# A request is a sum, whose weights are positions among the coefficients of all the requests.
Requests = tuple[Sum, ...]


class Selection(NamedTuple):
    """The planes that a call carries, and how it gets its results from them.

    Args:
        coordinates: Those of x that the requests name. Indices count among these.
        weights: The coefficient that each weight is, or UNWEIGHTED where a weight is zero.
        results: For each request, its terms: a plane, and a coefficient or UNWEIGHTED.
    """

    coordinates: tuple[int, ...]
    indices: tuple[Index, ...]
    sums: tuple[Sum, ...]
    weights: tuple[int, ...]
    results: tuple[tuple[tuple[int, int], ...], ...]


def select(requests: Requests) -> Selection:
    return Selection(*own_tuples(_selection(requests)))


@remembered
def _selection(requests: Requests) -> tuple[Any, ...]:
    coordinates = sorted({c for terms in requests for index, _, _ in terms for c in index})
    renamed = {c: k for k, c in enumerate(coordinates)}
    requests = tuple(
        tuple((tuple(renamed[c] for c in index), k, weight) for index, k, weight in terms)
        for terms in requests
    )
    collapsed, indices, sums = min(_choices(requests), key=lambda it: len(it[1]) + len(it[2]))
    looped = len(coordinates) > MOST_UNROLLED and _as_loops(indices, sums, len(coordinates))
    if not looped and len(indices) > _MOST_INDICES:
        raise ValueError(
            f"these requests need {len(indices):,} rows for each point, and no more than "
            f"{_MOST_INDICES:,} fit. Ask for fewer derivatives, or for a weighted sum of them"
        )
    carried, carried_sums, weights = looped or (indices, *_with_own_weights(sums))

    members = [member for index in carried for member in _members(index, len(coordinates))]
    position = {key: k for k, key in enumerate([*members, *sums])}
    results = []
    for terms, together in zip(requests, collapsed):
        alone = sorted(set(terms) - set(together))
        own = [(position[together], UNWEIGHTED)] if together else []
        results.append((*own, *[(position[index], weight) for index, _, weight in alone]))
    return tuple(coordinates), tuple(carried), carried_sums, weights, tuple(results)


def _below(indices: Iterable[Index], order: int = 4) -> set[Index]:
    """The derivatives up to that order from which Leibniz's rule makes these."""
    return {half for index in indices for half, _ in halves(index) if len(half) <= order}


def _choices(requests: Requests) -> list[tuple[list[Sum], list[Index], list[Sum]]]:
    """Ways to carry the requests: what is collapsed of each, the indices, and the sums.

    A derivative from which no other is made enters every rule linearly, so a weighted sum of such
    needs one plane. A sum of fourth derivatives in turn needs only its cofactors of the third.
    """
    terms = [term for request in requests for term in request]
    asked = {(), *[index for index, _, _ in terms]}
    alone = {(), *_below(asked), *[index for index, _, weight in terms if weight == UNWEIGHTED]}
    collapsed = [tuple(term for term in request if term[0] not in alone) for request in requests]
    collapsed = [together if len(together) > 1 else () for together in collapsed]
    sums = list(filter(None, collapsed))
    in_sums = {term for together in sums for term in together}
    apart = {(), *[term[0] for term in terms if term not in in_sums]}
    fourth = {index for index, _, _ in in_sums if len(index) == 4}
    cofactors = [cofactor(own, c) for own in sums for c in sorted(set().union(*fourth))]
    shared = apart | _below(asked - fourth) | _below(apart)

    def ordered(indices: set[Index]) -> list[Index]:
        return sorted(indices, key=lambda index: (len(index), index))

    return [
        ([()] * len(requests), ordered(asked | _below(asked)), []),
        (collapsed, ordered(shared | _below(fourth)), sums),
        (collapsed, ordered(shared | _below(fourth, 2)), [*filter(None, cofactors), *sums]),
    ]


def _with_own_weights(sums: list[Sum]) -> tuple[tuple[Sum, ...], tuple[int, ...]]:
    """The sums, with positions among only the coefficients that they use, and those."""
    used = sorted({weight for terms in sums for _, _, weight in terms})
    position = {weight: k for k, weight in enumerate(used)}
    renumbered = [tuple((index, k, position[w]) for index, k, w in terms) for terms in sums]
    return tuple(renumbered), tuple(used)


def _members(index: Index, count: int) -> list[Index]:
    if INNER in index:
        return list(combinations_with_replacement(range(count), 2))
    return [(c,) * len(index) for c in range(count)] if OUTER in index else [index]


def _as_loops(indices: list[Index], sums: list[Sum], count: int) -> Any:
    """The indices, sums and weights of loops over these planes, unless those would waste work."""
    every = indices + [index for terms in sums for index, _, _ in terms]
    is_mixed = any(len(set(index)) > 1 for index in every)
    if is_mixed and max(map(len, every)) > 2:
        return None

    def looped(index: Index) -> Index:
        return (OUTER, INNER) if is_mixed and len(index) == 2 else (OUTER,) * len(index)

    loops = tuple(dict.fromkeys(map(looped, indices)))
    if (OUTER,) not in loops or planes_of(count, loops, ()).total > len(indices) + 2:
        return None
    if is_mixed and extent(BY_PAIR, count) > 2 * len(every):
        return None
    looped_sums, weights = [], []  # type: list[Sum], list[int]
    for terms in sums:
        own: list[tuple[Index, int, int]] = []
        given = {index: weight for index, _, weight in terms}
        for loop in sorted(set(map(looped, given))):
            own.append((loop, 1, len(weights)))
            weights += [given.get(member, UNWEIGHTED) for member in _members(loop, count)]
        looped_sums.append(tuple(own))
    return loops, tuple(looped_sums), tuple(weights)
