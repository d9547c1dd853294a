"""Runs a chain of layers depth first, so that the tensors between them stay in cache.

The layers take turns, and in each turn a layer runs its usual kernel on a few of its units. A
tensor between two layers is a `Band`, a small buffer that holds only the rows that are still
needed. Each turn's pointer is offset so that those rows fall inside the band. Before more rows are
written, the band is compacted: the rows to keep are copied to its front.

All of this is planned once, as a list of ordinary steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sartor.backends.cpu.runner.row_flow import Piece, RowFlow
from sartor.backends.handles import ALIGNMENT, Band
from sartor.backends.steps.assembler import Step
from sartor.ir import ceil_div

# A single thread writes about this much in a turn, so that a few turns fit a second-level cache.
TURN_BYTES = 128 * 1024
# With several threads, each writes this many times as much. In small turns, most rows that a thread
# reads were last in another core's cache, which costs more than the chain saves.
THREADED_TURN_FACTOR = 8
LEAST_TURNS = 4  # a tensor that takes fewer turns gains nothing from a chain
COPY_BYTES = 1024  # the bytes that one unit of the compaction kernel copies


@dataclass(eq=False)
class ChainLink:
    """One layer of a chain. Every layer but the last writes a band."""

    step: Step
    flow: RowFlow | None
    band: Band | None = None
    pixel_bytes: int = 0  # the size of one pixel of the band
    compaction: Step | None = None  # copies from its first pointer to its second


@dataclass(eq=False)
class _Progress:
    """How far one layer has got, while the turns are planned."""

    link: ChainLink
    pieces: list[Piece]
    done: int = 0  # how many of the pieces have been given a turn
    front: int = 0  # the byte of the whole tensor that is at the band's start

    def written(self) -> tuple[int, int]:
        """Returns how many output pixels are finished, and up to which pixel any are written."""
        return self.pieces[self.done - 1][-2:] if self.done else (0, 0)


@dataclass
class Turns:
    """A chain's steps in running order, each with its link's index, and each band's bytes."""

    steps: list[tuple[int, Step]] = field(default_factory=list)
    bands: dict[Band, int] = field(default_factory=dict)


def turn_bytes(threads: int) -> int:
    """Returns about how many bytes a layer writes in one turn, over all of its threads."""
    return TURN_BYTES if threads == 1 else TURN_BYTES * THREADED_TURN_FACTOR * threads


def take_turns(links: Sequence[ChainLink]) -> Turns:
    """Plans the turns of a whole chain."""
    return _TurnPlanner(links).turns


class _TurnPlanner:
    def __init__(self, links: Sequence[ChainLink]) -> None:
        self.turns = Turns()
        self._layers = [_Progress(x, [*x.flow.pieces()] if x.flow else []) for x in links]
        self._turn_bytes = turn_bytes(max(each.step.most_threads for each in links))
        self._advance(0)

    def _advance(self, number: int) -> None:
        """Plans this layer's turns as far as its input allows.

        After each turn, the later layers consume what they can.
        """
        own = self._layers[number]
        while (stop := self._end_of_turn(number)) > own.done:
            first, last = own.pieces[own.done], own.pieces[stop - 1]
            if (band := own.link.band) is not None:
                self._compact(number, band)
                used = last.touched * own.link.pixel_bytes - own.front + COPY_BYTES
                self.turns.bands[band] = max(self.turns.bands.get(band, 0), used)
            fronts = {x.link.band: x.front for x in self._layers[max(number - 1, 0) : number + 1]}
            step, units = own.link.step, last.stop_unit - first.first_unit
            pointers = [
                (to, at - fronts[to] if isinstance(to, Band) else at) for to, at in step.pointers
            ]
            turn = replace(step, pointers=(*pointers,), first_unit=first.first_unit, units=units)
            self.turns.steps.append((number, turn))
            own.done = stop
            if band is not None:
                self._advance(number + 1)

    def _end_of_turn(self, number: int) -> int:
        """Returns the index of the piece at which this layer's next turn stops.

        The turn is empty while too little of its input is ready, and ends once it has written
        enough. Except at the end, a long turn is shortened to a multiple of the threads.
        """
        own, source = self._layers[number], self._layers[number - 1] if number else None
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
        count, threads = stop - own.done, own.link.step.most_threads
        return stop - count % threads if stop < len(pieces) and count > threads else stop

    def _compact(self, number: int, band: Band) -> None:
        """Moves the rows that are still needed to the front of the band.

        It does nothing if the copy would overlap its source, since the kernel cannot handle that.
        """
        own, reader = self._layers[number : number + 2]
        (needed, touched), size = own.written(), own.link.pixel_bytes
        if reader.done < len(reader.pieces):
            needed = min(needed, reader.pieces[reader.done].reads.start)
        front = needed * size // ALIGNMENT * ALIGNMENT
        units = ceil_div(touched * size - front, COPY_BYTES) if touched > needed else 0
        if front - own.front < units * COPY_BYTES:
            return
        if units and own.link.compaction is not None:
            pointers = (band, front - own.front), (band, 0)
            self.turns.steps.append(
                (number, replace(own.link.compaction, pointers=pointers, units=units))
            )
        own.front = front
