"""The tuning constants of domains, carried labels, gene modules and the test for spatial genes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DomainSettings:
    # A Visium spot has six neighbours, and more would blur thin layers.
    n_neighbours: int = 6
    # On a larger slide the mixtures are fitted to a sample, which keeps their cost constant.
    n_training_spots: int = 10_000
    # An EM step costs in proportion to spots times domains, so the sample shrinks for more than 30 domains.
    max_spot_domain_pairs: int = 300_000
    # The number of domains is picked on a smaller sample, because that fits every number in turn.
    n_picking_spots: int = 3000
    # A component with fewer spots than this has no reliable mean.
    min_spots_per_component: int = 10
    # Which optimum a mixture finds depends on how many leading columns it sees, so the voters see several numbers.
    column_fractions: tuple[float, ...] = (0.45, 0.55, 0.7, 1)
    # Successive starts scale the columns by these powers of their standard deviations.
    whitening_powers: tuple[float, ...] = (0.5, 1, 0, 0.5)
    # For each number of columns, this many of the best starts vote.
    n_voters: int = 3
    # EM from the right number of components often sticks, so it starts with this many more and merges them.
    n_extra_components: int = 7
    # A few EM steps are enough to tell which pair to merge next.
    em_steps_per_merge: int = 3
    # A voter's EM stops when a step gains less log-likelihood per spot than this. A rough optimum is enough to vote.
    voter_tolerance: float = 1e-3
    # The consensus gives the result, so its EM runs further.
    consensus_tolerance: float = 1e-4
    # EM that is still creeping after this many steps changes few labels.
    max_em_steps: int = 60
    # Added to the covariance, as a share of the total variance: a direction with less is not worth a domain.
    ridge: float = 3e-5
    # k-means only starts EM, so it need not converge.
    k_means_steps: int = 20
    # The votes are clustered from several starts, because no later step would mend a poor optimum.
    n_consensus_starts: int = 6
    # The log odds in favour of a domain that all of a spot's neighbours are in.
    potts_strength: float = 8.0
    # Borders move by about a spot a step, and should not move far.
    potts_steps: int = 15
    # Without a given number, at most this many domains are tried.
    max_picked_domains: int = 20
    # A further domain must add this much log-likelihood per spot, or a plain slide would be cut up.
    min_gain_per_domain: float = 0.45
    # On shuffled positions neighbours' states still correlate a little: the prior smooths them, and chance adds more.
    chance_share: float = 0.03
    chance_share_times_root_spots: float = 1.4


@dataclass(frozen=True)
class TransferSettings:
    # The classifier's cost stays constant on a large reference.
    n_training_spots: int = 10_000
    # Of the mean loss, with features of total variance one. Less would be overconfident on another donor.
    inverse_penalty: float = 30_000.0
    # Labels hardly change after this many steps of the solver.
    max_steps: int = 100
    # In units of the reference's variance. Another donor's spots lie below 0.3, and a new region above 1.
    half_familiar_novelty: float = 0.6
    # Gene levels of one tissue correlate at least this well, even between platforms.
    familiar_correlation: float = 0.4
    # The correlation of fewer genes' levels, or of levels that differ by less, is mostly chance.
    min_compared_genes: int = 15
    min_level_sd: float = 0.4


@dataclass(frozen=True)
class ModuleSettings:
    # For a given number of modules, k-means gets many starts, so that it changes little with the seed.
    n_starts: int = 20
    # Without a given number, merging starts from this many, enough for a small programme to have its own.
    n_first_modules: int = 40
    # Merging mends much of a poor optimum.
    n_first_starts: int = 5
    # Axes with more than this share of the leading one's variance count about equally. Weaker ones are mostly noise.
    damped_share: float = 0.1
    # Modules whose damped patterns correlate more than this are one programme.
    max_correlation: float = 0.75
    # A module needs the weight of this many well-determined genes: one gene alone is no module.
    min_genes: float = 1.5


@dataclass(frozen=True)
class SpatialTestSettings:
    # The finest tiles hold at least this many spots, so that each has several pairs.
    min_spots_per_tile: int = 4
    # Finer tiles would cost memory for each gene, and add little power on so large a slide.
    max_halvings: int = 13
    # On a larger slide, the moments of a gene's zeros are estimated from a sample of this many spots.
    n_sampled_spots: int = 4096
    # Each gene's largest residuals are clipped: this many times the square root of the number of spots.
    clipped_per_root_spots: float = 0.25
    # The score averages over the finest tiles only, where it is the correlation of nearby spots.
    n_scored_scales: int = 5
    # Genes are tested in blocks of about this many stored values, to bound memory.
    entries_per_block: int = 2**21
