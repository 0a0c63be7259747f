"""Many small kriging systems, solved side by side: the last axis of every array is a place."""

import numpy as np
import torch

from stgp._core.cpu.elementary import exp, f32
from stgp._core.cpu.jit import compiled, in_threads
from stgp._core.runtime import ranges

_LANES = 64


@compiled
def _correlate(kernel: int, distance: np.ndarray, scale: np.float32, out: np.ndarray) -> None:
    """`kernel` is an index into `gp.kernels.KERNELS`."""
    if kernel == 0:
        for i in range(len(out)):
            out[i] = exp(f32(-0.5) * (distance[i] * scale) ** 2)
        return
    scale *= f32(np.sqrt(2 * kernel - 1))
    linear, quadratic = f32(kernel >= 2), f32((kernel == 3) / 3)
    for i in range(len(out)):
        d = distance[i] * scale
        out[i] = (f32(1) + d * (linear + d * quadratic)) * exp(-d)


@compiled
def _krige(
    kernel: int,
    place_mw: np.ndarray,
    spot_nw: np.ndarray,
    neighbours_mk: np.ndarray,
    scale_g: np.ndarray,
    nugget_g: np.ndarray,
    first: int,
    last: int,
    weights_gmk: np.ndarray,
    variance_gm: np.ndarray,
) -> None:
    # The place itself is point k, so the factor's last row holds the half-solved weights.
    k, width = neighbours_mk.shape[1], place_mw.shape[1]
    n_pairs = (k + 1) * (k + 2) // 2
    point, present = np.zeros((k + 1, width, _LANES), f32), np.ones((k + 1, _LANES), f32)
    distance, lower = np.empty((n_pairs, _LANES), f32), np.empty((n_pairs, _LANES), f32)
    total, inverse, solved = np.empty(_LANES, f32), np.empty((k + 1, _LANES), f32), np.empty((k, _LANES), f32)
    for top in range(first, last, _LANES):
        used = min(_LANES, last - top)
        for lane in range(used):
            for i in range(k):
                spot = neighbours_mk[top + lane, i]
                present[i, lane] = spot >= 0
                for w in range(width):
                    point[i, w, lane] = spot_nw[max(spot, 0), w] - place_mw[top + lane, w]
        for i in range(k + 1):
            for j in range(i + 1):
                total[:] = 0
                for w in range(width):
                    a, b = point[i, w], point[j, w]
                    for lane in range(len(total)):
                        total[lane] += (a[lane] - b[lane]) * (a[lane] - b[lane])
                out = distance[i * (i + 1) // 2 + j]
                for lane in range(len(total)):
                    out[lane] = np.sqrt(total[lane])
        for g in range(len(scale_g)):
            _correlate(kernel, distance.ravel(), scale_g[g], lower.ravel())
            share, floor = f32(1) - nugget_g[g], nugget_g[g]
            for i in range(k + 1):
                row_i = i * (i + 1) // 2
                for j in range(i + 1):
                    row_j, entry = j * (j + 1) // 2, lower[row_i + j]
                    a, b = present[i], present[j]
                    for lane in range(len(total)):
                        total[lane] = f32(1) if i == j else share * entry[lane] * a[lane] * b[lane]
                    for column in range(j):
                        a, b = lower[row_i + column], lower[row_j + column]
                        for lane in range(len(total)):
                            total[lane] -= a[lane] * b[lane]
                    pivot = inverse[j]
                    if i == j:
                        for lane in range(len(total)):
                            entry[lane] = floor if total[lane] < floor else total[lane]
                            pivot[lane] = f32(1) / np.sqrt(entry[lane])
                    else:
                        for lane in range(len(total)):
                            entry[lane] = total[lane] * pivot[lane]
            for i in range(k - 1, -1, -1):
                entry, pivot, out = lower[k * (k + 1) // 2 + i], inverse[i], solved[i]
                for lane in range(len(total)):
                    total[lane] = entry[lane]
                for j in range(i + 1, k):
                    a, b = lower[j * (j + 1) // 2 + i], solved[j]
                    for lane in range(len(total)):
                        total[lane] -= a[lane] * b[lane]
                for lane in range(len(total)):
                    out[lane] = total[lane] * pivot[lane]
            for lane in range(used):
                variance_gm[g, top + lane] = lower[n_pairs - 1, lane]
                for i in range(k):
                    weights_gmk[g, top + lane, i] = solved[i, lane]


def krige(
    kernel: int,
    place_mw: torch.Tensor,
    spot_nw: torch.Tensor,
    neighbours_mk: torch.Tensor,
    scale_g: torch.Tensor,
    nugget_g: torch.Tensor,
    n_threads: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    weights_gmk = place_mw.new_empty(len(scale_g), *neighbours_mk.shape)
    variance_gm = place_mw.new_empty(len(scale_g), len(place_mw))
    inputs = [t.detach().contiguous().numpy() for t in (place_mw, spot_nw, neighbours_mk.int(), scale_g, nugget_g)]
    in_threads(
        lambda part: _krige(kernel, *inputs, part.start, part.stop, weights_gmk.numpy(), variance_gm.numpy()),
        ranges(len(place_mw), n_threads),
        n_threads,
    )
    return weights_gmk, variance_gm
