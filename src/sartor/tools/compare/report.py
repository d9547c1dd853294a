"""What `sartor compare` finds. The fields' names are those of its JSON."""

from __future__ import annotations

import io
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

import sartor
from sartor import InputError, LayerOutput, Placement
from sartor.cli import loading
from sartor.ir import Array
from sartor.runtime.options import takes_device
from sartor.tools.compare.differences import Allowance, Difference, between
from sartor.tools.data import array_files, inputs, metadata, samples
from sartor.tools.data.scaling import Scaling

_Key = tuple[str, str, int, int]  # a layer's name, operator and slot, and how many came before it


@dataclass(frozen=True)
class Side:
    backends: Sequence[str]
    threads: int | None
    device: str | None
    precision: str = "single"

    @property
    def is_reference(self) -> bool:
        """Whether `reference` runs every layer, as it does from the head of the list."""
        return self.backends[0] == "reference"

    def load(
        self, source: Path | bytes, shapes: Any, debug: Callable[[LayerOutput], None] | None = None
    ) -> sartor.Model:
        """Some layers have a kernel only once they are optimised, so the reference stands by."""
        return sartor.load(
            source,
            backends=[*self.backends, *["reference"] * (debug is not None)],
            threads=self.threads,
            device=self.device if takes_device(self.backends) else None,
            precision=self.precision,
            shapes=shapes,
            seed=0,
            debug=debug,
        )


@dataclass(frozen=True)
class LayerCheck:
    name: str
    op: str
    slot: int
    difference: Difference


@dataclass(frozen=True)
class OutputCheck:
    name: str
    difference: Difference | None  # None where no file holds it


@dataclass(frozen=True)
class Comparison:
    same: bool
    backends: Sequence[str]
    against: Sequence[str]  # back ends or files
    inputs: Sequence[samples.Fed]
    outputs: Sequence[OutputCheck]
    first_difference: LayerCheck | None = None
    layers: Sequence[LayerCheck] | None = None
    fallbacks: Sequence[Placement] = ()


class Job:
    """Runs the tested side as users would, and then holds it against something."""

    def __init__(
        self,
        path: Path,
        shapes: Any,
        input_files: Sequence[str] | None,
        scaling: Scaling | None,
        tested: Side,
    ) -> None:
        self._source, self._shapes, self._tested = loading.rereadable(path), shapes, tested
        model = tested.load(self._source, shapes)
        own = metadata.read(self._source, model).scalings
        feeds = inputs.prepare(model, samples.sources(model, input_files), scaling, own)
        self._arrays, self._fed = samples.arrays(feeds), samples.described(feeds)
        with samples.owning_up(feeds):
            self._outputs = model.run(self._arrays)
        dtypes = [each.dtype for each in self._arrays.values()]
        self._has_half = model.precision == "half" or np.dtype(np.float16) in dtypes

    def with_files(self, paths: Sequence[Path], allowance: Allowance) -> Comparison:
        outputs = self._checked(_saved_outputs(paths, list(self._outputs)), allowance)
        same = all(each.difference is None or each.difference.same for each in outputs)
        return Comparison(same, self._tested.backends, [*map(str, paths)], self._fed, outputs)

    def with_side(self, trusted: Side, allowance: Allowance) -> Comparison:
        """Compares each layer of the unoptimised graphs, and then the outputs as users get them.

        Where `reference` is trusted, its outputs are those of the unoptimised graph. Otherwise
        both sides would share any fault of a pass, and agree.
        """
        try:
            with tempfile.TemporaryFile() as spool:  # all layers at once may not fit in memory
                layers, fallbacks, wanted = self._by_layer(trusted, allowance, spool)
        except OSError as error:
            raise InputError(
                f"cannot keep the layers' outputs in a temporary file: {error}"
            ) from None
        if not trusted.is_reference:
            wanted = trusted.load(self._source, self._shapes).run(self._arrays)
        outputs = self._checked(wanted, allowance)
        first = next((each for each in layers if not each.difference.same), None)
        same = first is None and all(each.difference and each.difference.same for each in outputs)
        sides = self._tested.backends, trusted.backends
        return Comparison(same, *sides, self._fed, outputs, first, layers, fallbacks)

    def _checked(self, trusted: Mapping[str, Array], allowance: Allowance) -> list[OutputCheck]:
        found = {
            name: self._between(self._outputs[name], x, allowance) for name, x in trusted.items()
        }
        return [OutputCheck(name, found.get(name)) for name in self._outputs]

    def _between(self, array: Array, trusted: Array, allowance: Allowance) -> Difference:
        """The rounding of a float16 tensor stays in all that follows it."""
        self._has_half |= np.dtype(np.float16) in (array.dtype, trusted.dtype)
        return between(array, trusted, allowance, self._has_half)

    def _by_layer(
        self, trusted: Side, allowance: Allowance, spool: IO[bytes]
    ) -> tuple[list[LayerCheck], list[Placement], Mapping[str, Array]]:
        """The checks, the tested layers that fell back, and the trusted side's outputs."""
        places: dict[_Key, int] = {}
        checks: list[LayerCheck] = []

        def keep(key: _Key, array: Array) -> None:
            places[key] = spool.seek(0, io.SEEK_END)
            np.save(spool, array, allow_pickle=False)

        def check(key: _Key, array: Array) -> None:
            difference = Difference(False, "a layer that the trusted side does not reach")
            if key in places:
                spool.seek(places.pop(key))
                difference = self._between(array, np.load(spool, allow_pickle=False), allowance)
            checks.append(LayerCheck(*key[:3], difference))

        wanted, _ = self._watch(trusted, keep)
        _, placement = self._watch(self._tested, check)
        missed = Difference(False, "a layer that only the trusted side reaches")
        checks += [LayerCheck(*key[:3], missed) for key in places]
        return checks, [each for each in placement if each.reason], wanted

    def _watch(
        self, side: Side, see: Callable[[_Key, Array], None]
    ) -> tuple[Mapping[str, Array], Sequence[Placement]]:
        seen: Counter[tuple[str, str, int]] = Counter()

        def debug(output: LayerOutput) -> None:
            key = output.name, output.op, output.slot
            see((*key, seen[key]), output.array)
            seen[key] += 1

        model = side.load(self._source, self._shapes, debug)
        return model.run(self._arrays), model.placement


def _saved_outputs(paths: Sequence[Path], names: Sequence[str]) -> dict[str, Array]:
    """Arrays go by their names. The others fill the remaining outputs in the model's order."""
    found: dict[str, Array] = {}
    unnamed = []
    listing = f"the model's outputs are {', '.join(map(repr, names))}"
    for path in paths:
        data = array_files.read_bytes(path)
        if not (
            arrays := array_files.numpy_arrays(path, data) or array_files.tensor_proto(path, data)
        ):
            raise InputError(f"{path} is not NumPy arrays (.npy, .npz) or an ONNX tensor (.pb)")
        for number, (name, array) in enumerate(arrays.items()):
            if name in found:
                raise InputError(f"output {name!r} is given twice")
            if name in names:
                found[name] = array
            elif len(arrays) == 1 or name == f"arr_{number}":
                unnamed.append(array)
            else:
                raise InputError(f"{path} holds {name!r}, which is no output; {listing}")
    free = [name for name in names if name not in found]
    if len(unnamed) > len(free):
        raise InputError(f"there are more expected arrays than outputs; {listing}")
    return found | dict(zip(free, unnamed, strict=False))
