"""Do 90% credible intervals cover the true mean, on simulated tissue that is not drawn from the model?

Each row pools several slides, since whether one hole hides a border is a single throw of the dice.
"""

import numpy as np
from anndata import AnnData

import stgp

SLIDES = {
    "2,000 x 200, 600 counts": (2000, 200, 600),
    "3,000 x 100, 100 counts": (3000, 100, 100),
    "2,000 x 100, 3,000 counts": (2000, 100, 3000),
}
N_SEEDS = 4


def measure(adata: AnnData, seed: int) -> np.ndarray:
    """At fitted spots, new spots and in a hole: the mean sd, and coverage of each gene's share and absolute mean."""
    random, xy = np.random.default_rng(seed), adata.obsm["spatial"]
    distance = np.linalg.norm(xy - xy.max(0) * random.uniform(0.25, 0.75, 2), axis=1)
    hole = distance <= np.quantile(distance, 0.05)
    new = (random.random(adata.n_obs) < 0.1) & ~hole
    fitted = stgp.tl.fit_mogp(adata[~hole & ~new], progress=False, copy=True)
    rows = []
    for at, part in ((None, fitted), (adata[new], adata[new]), (adata[hole], adata[hole])):
        bounds, absolute = stgp.tl.predict_mogp(fitted, at).layers, part.layers["true_mean"]
        depth_free = stgp.tl.predict_mogp(fitted, at, size_factor=1).layers
        pairs = (depth_free, absolute / absolute.sum(1, keepdims=True)), (bounds, absolute)
        covered = (((layers["lower"] <= mean) & (mean <= layers["upper"])).mean() for layers, mean in pairs)
        rows.append((bounds["sd"].mean(), *covered))
    return np.array(rows)


def main() -> None:
    print("Each cell: fitted spots, new spots, hole.\n")
    print("| slide | mean sd | coverage of the gene's share | coverage of the absolute mean |\n|---|---|---|---|")
    for name, (n_obs, n_genes, depth) in SLIDES.items():
        slides = (stgp.datasets.simulate(n_obs, n_genes, depth=depth, rng=seed) for seed in range(N_SEEDS))
        columns = np.mean([measure(adata, seed) for seed, adata in enumerate(slides)], axis=0).T
        cells = (", ".join(f"{value:.3f}" for value in values) for values in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
