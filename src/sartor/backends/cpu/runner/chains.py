"""Runs a chain of layers depth first, so that what passes between them stays in cache.

The layers take turns at a few of their units each, with their usual kernels. A tensor between two
is a `Band`: only the rows that are still needed exist, and each turn's pointer is moved so that
they fall there. Before more rows are written, the ones that are kept slide to the front.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sartor.backends.cpu.runner.steps import Step
from sartor.backends.cpu.schedules.row_flow import Piece
from sartor.backends.handles import ALIGNMENT, Band
from sartor.ir import ceil_div

TURN_BYTES = 128 * 1024  # that a lone thread writes in a turn. A few fit a second-level cache
# Several threads each write this many times more. In small turns, most rows that a thread meets
# were last in another core's cache, which costs more than the chain saves.
SHARED_TURN = 8
LEAST_TURNS = 4  # for a chain to gain anything
SLIDE_BYTES = 1024  # that a unit of the sliding kernel copies


@dataclass(eq=False)
class Link:
    """One layer of a chain. All but the last write a band."""

    step: Step
    band: Band | None = None
    pixel_bytes: int = 0  # of the band
    slide: Step | None = None  # copies from its first pointer to its second


@dataclass(eq=False)
class _Progress:
    link: Link
    pieces: list[Piece]
    done: int = 0
    front: int = 0  # the byte of the whole tensor that is at the band's start

    def written(self) -> tuple[int, int]:
        """The pixels that are finished, and those that are touched."""
        return self.pieces[self.done - 1][-2:] if self.done else (0, 0)


@dataclass
class Turns:
    """Steps in running order, each with the number of its link; and the bytes of each band."""

    steps: list[tuple[int, Step]] = field(default_factory=list)
    bands: dict[Band, int] = field(default_factory=dict)


def turn_bytes(threads: int) -> int:
    return TURN_BYTES if threads == 1 else TURN_BYTES * SHARED_TURN * threads


def take_turns(links: Sequence[Link]) -> Turns:
    return _Chain(links).turns


class _Chain:
    def __init__(self, links: Sequence[Link]) -> None:
        self.turns = Turns()
        self._all = [_Progress(x, [*x.step.flow.pieces()] if x.step.flow else []) for x in links]
        self._turn_bytes = turn_bytes(max(each.step.threads for each in links))
        self._advance(0)

    def _advance(self, number: int) -> None:
        """Runs this layer as far as its source allows, and after each turn those behind it."""
        own = self._all[number]
        while (stop := self._end_of_turn(number)) > own.done:
            first, last = own.pieces[own.done], own.pieces[stop - 1]
            if (band := own.link.band) is not None:
                self._slide(number, band)
                used = last.touched * own.link.pixel_bytes - own.front + SLIDE_BYTES
                self.turns.bands[band] = max(self.turns.bands.get(band, 0), used)
            fronts = {x.link.band: x.front for x in self._all[max(number - 1, 0) : number + 1]}
            step, units = own.link.step, last.stop_unit - first.first_unit
            pointers = [
                (to, at - fronts[to] if isinstance(to, Band) else at) for to, at in step.pointers
            ]
            turn = replace(step, pointers=(*pointers,), first_unit=first.first_unit, units=units)
            self.turns.steps.append((number, replace(turn, threads=min(step.threads, units))))
            own.done = stop
            if band is not None:
                self._advance(number + 1)

    def _end_of_turn(self, number: int) -> int:
        """It waits while little of its source is there, and stops once it has written enough."""
        own, source = self._all[number], self._all[number - 1] if number else None
        pieces, stop, begun = own.pieces, own.done, own.written()[0]
        while stop < len(pieces):
            if source is not None and pieces[stop].reads.stop > source.written()[0]:
                ready = source.written()[0] - pieces[own.done].reads.start
                if 2 * ready * source.link.pixel_bytes < self._turn_bytes:
                    return own.done
                break
            nbytes = (pieces[stop].touched - begun) * own.link.pixel_bytes
            if stop > own.done and nbytes > self._turn_bytes:
                break
            stop += 1
        count, threads = stop - own.done, own.link.step.threads
        return stop - count % threads if stop < len(pieces) and count > threads else stop

    def _slide(self, number: int, band: Band) -> None:
        """Only if the copy does not overlap itself."""
        own, reader = self._all[number : number + 2]
        (needed, touched), size = own.written(), own.link.pixel_bytes
        if reader.done < len(reader.pieces):
            needed = min(needed, reader.pieces[reader.done].reads.start)
        front = needed * size // ALIGNMENT * ALIGNMENT
        units = ceil_div(touched * size - front, SLIDE_BYTES) if touched > needed else 0
        if front - own.front < units * SLIDE_BYTES:
            return
        if units and own.link.slide is not None:
            pointers = (band, front - own.front), (band, 0)
            self.turns.steps.append(
                (number, replace(own.link.slide, pointers=pointers, units=units))
            )
        own.front = front
