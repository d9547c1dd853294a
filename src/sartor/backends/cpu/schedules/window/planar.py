"""Schedules `Window` for planar data, such as NCHW or one channel, with pixels in the lanes."""

from __future__ import annotations

from dataclasses import dataclass

from sartor.backends.cpu.schedules.base import Region, Span
from sartor.backends.cpu.schedules.window.schedule import Row, WindowSchedule
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, lane
from sartor.kernels.summation import summing_in_blocks


@dataclass(frozen=True)
class PlanarWindowSchedule(WindowSchedule):
    """The partition's axes are images, channels and rows. A tile is one vector of pixels."""

    @property
    def name(self) -> str:
        return f"planar_{super().name}"

    def emit_region(self, k: Builder, region: Region) -> None:
        images, channels, rows = region
        for channel in k.range(channels.start, channels.stop):
            for y in k.range(rows.start, rows.stop):
                self._open_row(k, self._row(k, images.start, y, Span(channel, channel + 1, 1)))

    def _tile(self, k: Builder, row: Row, x: Expr, length: int) -> None:
        columns, channel, x = self.window.columns, row.channels.start, x + lane(length)
        total = self._start(k, channel, length)
        with summing_in_blocks(k, [total], combine=self.window.combine):
            for tap_row in self._tap_rows(k, row):
                for tap in range(columns.taps):
                    term = self._term(
                        row, tap_row, columns.start(x) + tap * columns.dilation, channel
                    )
                    self._accumulate(k, total, term, self._weight(tap_row, tap, channel))
        self._epilogue(k, (row.image, row.y, x, channel), total)

    def _edge_pixel(self, k: Builder, row: Row, x: Expr) -> None:
        self._clipped(k, row, x, [row.channels.start], lanes=1)
