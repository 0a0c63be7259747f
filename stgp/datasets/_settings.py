"""What the simulated tissue looks like. Lengths are fractions of the slide's side unless they name a unit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SimulationSettings:
    # The distance between Visium's spots.
    spacing_um: float = 100.0
    # Layers and a lesion give sharp borders, which a smooth model finds hard.
    n_layers: int = 4
    lesion_radius: float = 0.16
    # Blobs give smooth patterns that cross those borders.
    n_blobs: int = 3
    blob_sd: float = 0.08
    # The other genes have no pattern, so that false discoveries can be counted.
    spatial_gene_fraction: float = 0.6
    # Library sizes differ between spots, so that a model has to use size factors.
    log_library_size_sd: float = 0.3
    # Mild overdispersion, so that the counts are not Poisson.
    inverse_dispersion: float = 10.0
    # Counts are drawn in blocks of this many entries, so that a large slide is never dense.
    entries_per_block: int = 2**22
    # The dense layer of true means is kept only up to this many entries (64 MB).
    max_true_mean_entries: int = 2**24
