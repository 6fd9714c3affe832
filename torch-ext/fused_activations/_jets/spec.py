"""Describes the activation of a jet."""

from typing import NamedTuple

from .._core.portable import portable


@portable
class JetSpec(NamedTuple):
    """A jet is a matrix made of `coordinates` + 2 planes, each with one row for every point.

    The planes hold the values, their derivative by each coordinate, and their Laplacian over the
    first `summed` coordinates.
    """

    activation: str
    coordinates: int
    summed: int

    def points(self, rows: int) -> int:
        return rows // (self.coordinates + 2)
