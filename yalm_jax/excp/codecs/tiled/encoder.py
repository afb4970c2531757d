"""Shares bits out among the tiles of a save.

A tile's step follows its change since the previous checkpoint, whatever it is coded against. So a keyframe,
or a delta from an earlier parent, is as true as its neighbours, and takes more bits for it.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np

from yalm_jax.excp.arrays import host, mixtures, tiles
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.arrays.trees import Path
from yalm_jax.excp.codecs.protocol import Judge, Parameter
from yalm_jax.excp.codecs.tiled import experts, search
from yalm_jax.excp.codecs.tiled.search import Goal, Trial
from yalm_jax.excp.codecs.tiled.tile import Coded, Tile
from yalm_jax.parallel import peers

MIN_BUDGET = 8192
"""The least budget in bits. A manifest takes about as many, so a smaller one gains nothing."""
COPY_SHARE = 0.5
"""Of the budget, for a copy of the weights. An average moves less than they do, and more smoothly."""
ROW_STEP = 0.7
"""The factor on a vector's step. Norms and biases are few and matter much."""
VECTOR_ERROR, MAX_VECTOR = 1 / 32, 1 << 16
"""The factor on the safe error of a router, and of a few vectors up to this size. More are flat matrices."""
SENSITIVITY_POWER = 0.4
FIRST_SHARE = 0.25
"""Of the bound on the divergence, for a lossy first step. The second would have to mend a coarser one."""
LONG_DELTA_STEP, MAX_LONG_DELTA_COARSENESS = 1.3, 1.6
"""The factor on a keyframe's or a long delta's steps, and its limit. Their grids are fuller, so err less."""

Records = dict[Tile, Coded]


class Encoder:
    """Quantizes this process's tiles, at each coarseness that the search asks for.

    Tiles whose effect the probe measures, or that share a budget, get their steps from one another's
    figures. Any other tile has a step of its own and the safe bound, so it is coded as soon as it is read.
    An expert that the probe hardly reaches, or that hardly trains, shares and keeps the safe bound too.
    """

    def __init__(
        self, parameters: list[Parameter], goal: Goal, judge: Judge | None, coarseness: float | None
    ) -> None:
        has_references = any(parameter.reference for parameter in parameters)
        known = judge({}) if judge and has_references else {}
        self._judge = judge if math.isfinite(known.get("loss", math.nan)) else None
        self._has_divergence = bool(self._judge) and goal.follows_divergence(known)
        self._is_long_delta = any(each.reference is not each.previous for each in parameters)
        if any(each.is_first for each in parameters):
            goal = dataclasses.replace(goal, max_divergence=FIRST_SHARE * goal.max_divergence)
        self._goal = goal if any(each.moments for each in parameters) else goal.without_resumes()
        self._start = search.first_guess(goal.bits)
        if coarseness and (self._has_divergence or goal.is_budget):
            self._start = min(coarseness, self._goal.max_coarseness)

        self._routers = mixtures.routers_among([each.path for each in parameters])
        self._starved = experts.starved(filter(self._is_shared, parameters))
        self.tiles: dict[Parameter, list[Tile]] = {parameter: [] for parameter in parameters}
        places = [(parameter, box) for parameter in parameters for box in parameter.weight.tiles]
        for tile in in_threads(lambda place: self._measure(*place), places):
            self.tiles[tile.parameter].append(tile)
        flags = np.array([_flags(own) for own in self.tiles.values()], np.int64).reshape(-1, 3)
        bad_weight, bad_guide, changed = peers.all_sum(flags).T > 0
        self.with_bad_guide = set(itertools.compress(parameters, bad_guide))
        # A tensor that is not finite somewhere is kept whole, for whoever looks for the cause.
        self._coded = list(itertools.compress(parameters, changed & ~bad_weight & ~bad_guide))
        self._changed = [tile for each in self._coded for tile in self.tiles[each] if tile.spectrum]

    def run(self) -> tuple[Records, dict[str, float]]:
        """The records and the measures of the chosen trial. Both are empty if none keeps the bounds."""
        if not self._coded:
            return {}, {}
        self._share_out()
        if self._goal.is_budget and not self._is_long_delta:
            first = search.fit_budget(self._attempt, self._start, self._budget())
        else:
            first = self._attempt(self._start)
        if not (found := search.fit_bounds(self._attempt, self._judged, first, self._goal)):
            return {}, {}
        trial, measured = found
        return trial.records, measured | {"coarseness": (trial if self._has_divergence else first).coarseness}

    def _is_shared(self, parameter: Parameter) -> bool:
        return self._goal.is_budget or (self._has_divergence and parameter.is_probed)

    def _measure(self, parameter: Parameter, box: Box) -> Tile:
        goal, is_shared = self._goal, self._is_shared(parameter)
        weight = parameter.weight
        is_vector = weight.size <= MAX_VECTOR and weight.size < tiles.MIN_SIDE * max(weight.shape)
        safe_error = goal.safe_error * (VECTOR_ERROR if is_vector or parameter.path in self._routers else 1)
        is_seen = experts.is_reached(parameter, box) and (parameter, box) not in self._starved
        is_measured = is_shared and is_seen and not parameter.is_probe_narrow
        tile = Tile(parameter, box, goal.max_error, math.inf if is_measured else safe_error)
        if tile.spectrum and not is_shared:
            tile.quantize(self._step(tile, math.inf))
        tile.release(is_final=not is_shared and (self._has_divergence or not self._judge))
        return tile

    def _share_out(self) -> None:
        """Finds the steps at a coarseness of 1 for the tiles that share."""
        shared = [tile for tile in self._changed if self._is_shared(tile.parameter)]
        figures = [(t.changed_size, t.change, t.sensitivity, bool(t.parameter.curvature)) for t in shared]
        sizes, change, sensitivity, is_curvature = np.array(figures, np.float64).reshape(-1, 4).T

        # A tensor without a second moment counts as a typical one. So does a starved expert, whose moment
        # has dwindled by so many octaves that it would make all the others' steps finer.
        known = (sensitivity > 0) & np.array(
            [(t.parameter, t.box) not in self._starved for t in shared], bool
        )
        count, logarithms = _total(sizes[known], sizes[known] * np.log(sensitivity[known]))
        typical = math.exp(logarithms / max(count, 1))
        sensitivity = np.where(known, sensitivity, typical)
        rms = sensitivity * np.sqrt(change / sizes)
        self._size, rms_sum, self._change = _total(sizes, sizes * rms, change * sensitivity**2)
        # With the true curvature, one weighted step for all gives the least divergence for the bits.
        mean = rms_sum / max(self._size, 1)
        # A second moment is a rougher guide. Then the step is halfway, by ratio, between that and equal bits
        # for all; and finer still where gradients are large, as the divergence grows with their square.
        rough = np.sqrt(rms * mean) * (typical / sensitivity) ** SENSITIVITY_POWER
        steps = np.where(is_curvature, mean, rough) / sensitivity
        self._shares = dict(zip(shared, zip(steps, sensitivity, strict=True), strict=True))

    def _budget(self) -> float:
        (copies,) = _total([tile.changed_size for tile in self._shares if tile.parameter.paths.is_copy])
        budget = self._goal.bits * (1 - (1 - COPY_SHARE) * copies / self._size)
        budget = max(budget, min(MIN_BUDGET / self._size, 8))
        # A vector has a level for each entry, which can take more than the whole budget.
        (level_bits,) = _total([8 * len(tile.levels_record) for tile in self._shares])
        return max(budget - level_bits / self._size, budget * 2 / 3)

    def _step(self, tile: Tile, coarseness: float) -> float:
        rms, usual = math.sqrt(tile.change / tile.changed_size), search.first_guess(self._goal.bits)
        if self._is_shared(tile.parameter):
            return self._limited(tile, coarseness * self._shares[tile][0], coarseness)
        # Only a probe's one loss asks again for such a tile, and perhaps for a finer one.
        return min(self._limited(tile, usual * rms, usual), tile.max_step) * min(coarseness / usual, 1)

    def _limited(self, tile: Tile, step: float, coarseness: float) -> float:
        assert tile.spectrum
        if tile.shape[0] == 1:
            step *= ROW_STEP
        if self._goal.max_grid_step < math.inf:
            noise = math.sqrt(tile.change / tile.changed_size * tile.spectrum.noise_share)
            step = min(step, self._goal.max_grid_step * noise)
        if self._is_long_delta:
            step *= min(max(MAX_LONG_DELTA_COARSENESS / coarseness, 1), LONG_DELTA_STEP)
        return step

    def _attempt(self, coarseness: float) -> Trial:
        coded = in_threads(lambda tile: tile.quantize(self._step(tile, coarseness)), self._changed)
        records = {tile: one for tile, one in zip(self._changed, coded, strict=True) if one.record}
        shared = [(tile, one) for tile, one in records.items() if tile in self._shares]
        spent, error = _total(
            [8 * (len(one.record) - len(tile.levels_record)) for tile, one in shared],
            [one.weighted_error * self._shares[tile][1] ** 2 for tile, one in shared],
        )
        return Trial(coarseness, spent / max(self._size, 1), error / (self._change or 1), records)

    def _judged(self, trial: Trial) -> dict[str, float]:
        def read(own: dict[Box, Tile], box: Box) -> np.ndarray:
            return own[box].restored(trial.records.get(own[box], Coded()).record)

        if not self._judge:
            return {}
        restored: dict[Path, host.Reader] = {
            each.path: functools.partial(read, {tile.box: tile for tile in self.tiles[each]})
            for each in self._coded
        }
        return self._judge(restored)


def _flags(own: list[Tile]) -> list[bool]:
    """Whether any tile has an uncodable weight, an uncodable guide, or a residual to code."""
    return [
        not all(tile.is_weight_codable for tile in own),
        not all(tile.is_guide_codable for tile in own),
        any(tile.spectrum for tile in own),
    ]


def _total(*own: Any) -> list[float]:
    """The sum of each vector over all processes."""
    return peers.all_sum(np.array([math.fsum(values) for values in own])).tolist()
