"""Every budget and threshold of the engine, each with its reason.

Names begin with the method that they belong to.
"""

from typing import NamedTuple

from bayesview.backend.batching import LaunchShape, LaunchShapes


class SamplingBudget(NamedTuple):
    """The work allowed for a search for modes, and for adaptive importance sampling round them."""

    start_count: int
    step_count: int  # Of the optimizer, from each start.
    component_count: int
    draw_count: int  # In each round.
    min_rounds: int
    max_rounds: int  # At `MIXTURE_REFERENCE_TOL` or looser. Tighter tolerances get more in proportion.
    stops_early: bool = False  # Whether to stop as soon as the rounds needed are projected to exceed that.
    single_round_tol: float = float("inf")  # Above this tolerance, `min_rounds` does not apply.
    max_missed_mass: float = 0.1  # What a search may omit for adaptation to find. More needs the next budget.


# Errors and precision

ERROR_INFLATION = 1.25
"""Heavy-tailed importance weights understate their own spread by this factor, against far longer runs."""

ROUNDING_TOL_FACTOR = 200
"""No tolerance under this multiple of the float64 rounding error is sought, since more draws cannot help."""

ROUNDING_MAX_ERROR = 0.5
"""Above this rounding error, differences no longer measure a mode's curvature, and the error is unknown."""

FLOAT32_TOL_FRACTION = 0.25
"""Float32 serves if its rounding error is under this fraction of tol, which then adds 3% to the error."""

FLOAT32_MAX_TOL = 0.04
"""Looser tolerances count as this one, because Newton's finite differences need that precision."""

FLOAT32_POWER_MARGIN = 3
"""The float type must suit this multiple of the expected sum of squares, which few problems exceed."""

# Newton's method

NEWTON_STENCIL_RANGE = {"float64": (0.03, 10.0), "float32": (0.25, 0.25)}
"""The least and the largest finite-difference step, in standard deviations."""

NEWTON_STENCIL_PER_ROUNDING = 100
"""The step is this multiple of the root of the density's rounding error, so second differences exceed it."""

NEWTON_MIN_CURVATURE = 0.3
"""Added to the curvature, so that an undetermined angle gets the variance of a uniform one."""

NEWTON_STEP_LENGTHS = 0.0, 0.02, 0.1, 0.3, 0.6, 1.0, 1.7, 3.0
"""The multiples of a step that the line search tries: short ones for curved ridges, long ones for flat."""

NEWTON_MIN_GAIN, NEWTON_MAX_VOLUME_CHANGE = 0.02, 0.3
"""A search ends when a step gains fewer nats than the first, and changes the mode's volume by under the
second.
"""

# Adaptive mixtures

MIXTURE_DEGREES_OF_FREEDOM = 5
"""Of each t distribution: heavy enough for skewed modes, and odd, so that its density is an integer power."""

MIXTURE_MERGE_DISTANCE = 2.0
"""Modes within this many standard deviations of a heavier one are the same mode."""

MIXTURE_MIN_MODE_MASS, MIXTURE_HEAVY_MODE_MASS = 1e-5, 0.05
"""Relative to the heaviest mode: the least mass that gets a component, and that gets spare components."""

MIXTURE_SCATTER = 0.6
"""Spare components start this many standard deviations from their mode, so that adaptation separates them."""

MIXTURE_INITIAL_POWER, MIXTURE_SAMPLING_POWER = 0.7, 0.75
"""Initial weights and numbers of draws follow these powers of the masses: light components cover the tails.
"""

MIXTURE_SINGLETON_FRACTION = 0.2
"""The unfound mass per unit mass of the modes that only one start reached, after Good and Turing."""

MIXTURE_BLOCK_SIZE = 32
"""Draws are assigned to components in blocks of this many, so that a CPU can vectorize them."""

MIXTURE_MAX_OFFSET = 20.0
"""The half-width of a component's window along a slant or an unbounded coordinate, where no mass is left."""

MIXTURE_THINNING = 4
"""Adaptation, the costliest step, uses one draw in this many."""

MIXTURE_ADAPTED_ROUNDS, MIXTURE_ADAPTATION_PERIOD = 3, 3
"""The first rounds are all followed by adaptation, and then one in this many: it costs as much as a round."""

MIXTURE_INFLATION = 1.1
"""A component's squared scale over the variance of its draws. Too wide is safer than too narrow."""

MIXTURE_WEIGHT_PRIOR_DRAWS, MIXTURE_MIN_WEIGHT = 10, 1e-4
"""The old weights count as this many effective draws, and no weight falls to zero."""

MIXTURE_SUPPORT_DECAY = 0.5
"""The fraction of its effective draws that a component remembers from one round to the next."""

MIXTURE_RELOCATION_WEIGHTS = 0.02, 0.1
"""A single draw with more than the first weight gets a component, whose weight is at most the second."""

MIXTURE_NEWEST_ROUND_WEIGHT, MIXTURE_ROUND_OFFSET = 2.3, 0.6
"""Round t gets the fraction 2.3 / (t + 0.6), so a weight of about t^1.5, as later proposals are better."""

MIXTURE_MAX_CARRIED_ERROR = 9
"""It replaces the infinite error before the first round, whose share is zero. No round's error is so high."""

MIXTURE_MAX_BATCH_SIZE = 32
"""Problems in one batch on a CPU, however small they are. More would mostly be padding."""

MIXTURE_BATCHES_PER_LAUNCH = 8
"""On a CPU. It amortizes the dispatch. A launch allocates the draws of this many batches, even for one."""

MIXTURE_REFERENCE_TOL, MIXTURE_MAX_BUDGET_FACTOR = 0.03, 100
"""The tolerance for which budgets are stated, and the most by which a tighter one multiplies them."""

MIXTURE_MAX_PROJECTED_ERROR = 0.6
"""A larger error rests on a few draws, so the rounds needed cannot be projected from it."""

MIXTURE_ROUNDS_PER_LAUNCH = 8
"""The rounds whose random numbers are generated together. Most problems need no more."""

MIXTURE_BATCH_ELEMENTS = 65536
"""Problems times components times draws in one batch, which then fits a CPU's second-level cache."""

MIXTURE_MAX_DRAWS_PER_EFFECTIVE = 64
"""Sampling for posterior draws stops at this many per effective draw requested, which bounds its time."""

# Relative poses in the isotropic world

GRAM_MAX_VIEWS = 7
"""With more views the modes multiply, and the integral over shapes is the more reliable."""

GRAM_BUDGET = SamplingBudget(16, 8, 8, 1024, 3, 64, single_round_tol=0.15)
"""Enough for about 99% of problems. The others cost less over shapes than with a larger mixture."""

GRAM_EM_STEPS = 16
"""The expectation-maximization steps from each start: enough to settle in a basin, though not on a ridge."""

GRAM_MAX_PASSES = 6
"""Passes of those steps, one per Newton step up to this. A target that fits badly creates many sharp modes.
"""

GRAM_PERTURBED_MODES = 4
"""The best results so far, whose perturbations start the next pass."""

GRAM_MIN_STEPS, GRAM_STEPS_PER_WIDTH = 2, 0.18
"""Newton takes 0.18 / width steps: adaptation corrects a broad mode, but cannot follow a narrow ridge."""

GRAM_MIN_SHARPNESS = 10
"""Added to a mode's expected curvature, so that its initial width is at most 0.3 radians."""

GRAM_PRUNE_MARGIN = 5
"""Nats by which the modes' Laplace mass must be below the prune threshold, for what that mass misses."""

GRAM_ROD_ELONGATION, GRAM_ROD_THICKNESS = 10, 15
"""A rod's second eigenvalue is under 1/10 of its first, and under 15 times the largest that noise gives."""

GRAM_FLAT_THICKNESS, GRAM_FLAT_WIDTH = 1, 3
"""A flat shape's third eigenvalue is under the largest that noise gives, and its second over 3 times that."""

GRAM_SLOW_ELONGATION, GRAM_SLOW_ROUNDS, GRAM_SLOW_TOL = 4, 8, 0.04
"""A ratio of 4 makes a rod too, if an error of 0.04 takes over 8 rounds. Such values were up to 0.2 low."""

GRAM_DEGENERATE_TOL_FACTOR = 3
"""Times tol: the error to which the mixture of a rod-like or flat shape is adapted for `split_integral`."""

GRAM_DEGENERATE_BIAS = 0.15
"""The nats that a mixture can miss of a rod-like or flat shape, which its weights do not show."""

GRAM_OMITTED_BIAS = 0.2
"""The fraction of the omitted modes' mass that adaptation is assumed not to recover."""

GRAM_TOLERATED_BIAS = 0.03
"""A suspected bias under this is accepted at any tolerance: the other integral's may be as large."""

GRAM_DRAW_TOL = 0.025
"""A proposal for posterior draws is adapted until it estimates the evidence to this standard error."""

GRAM_LAUNCH = LaunchShapes(cpu=LaunchShape(32, 2, 2), accelerator=LaunchShape(512, 256, 512))
"""Problems per launch and per batch. On a GPU, a batch takes as long as its sequence of small operations."""

# A mixture over poses, and what it misses

SPLIT_MAX_WEIGHT = 10
"""Mean weights at which the mixture's weights are truncated. A good mixture has 1% of its mass beyond."""

SPLIT_COVERED_SHARE = 0.55
"""The fraction of tol for the truncated term. Its draws cost a thirtieth of those of the other."""

SPLIT_ERROR_FACTOR = 1.5
"""As `ERROR_INFLATION`, for the other term: its few large weights are rarer still."""

SPLIT_MAX_BATCHES = 24
"""Batches of draws of the shape, at `SHAPE_REFERENCE_TOL` or looser: as many draws as `SHAPE_MAX_ROUNDS`."""

SPLIT_MAX_ROUNDS = 128
"""Rounds of the truncated term at that tolerance. They suffice for its largest possible variance."""

SPLIT_MAX_MISSED_FRACTION = 0.04
"""A mixture that misses less than this supplies an object's pose table, which is then 20 times cheaper."""

SPLIT_MAX_LOG_RATIO = 100
"""Nats by which a later batch may exceed the first without overflow. Its error then shows the failure."""

SPLIT_BATCH_SIZE = 1
"""Problems in a launch on a CPU. Few need this integral at once."""

# A single mode

SINGLE_MODE_MIN_LEAD, SINGLE_MODE_REFERENCE_ROWS = 8, 7
"""A solid's third eigenvalue exceeds its fourth by 8 times the misfit, and by more with under 7 rows."""

SINGLE_MODE_MIN_THICKNESS = 6
"""The least square of that lead over the first eigenvalue. Below it, mirror poses held up to 0.7 nats.

A view's tilt t changes its fit by the first eigenvalue times t^4, and only the third tells t from -t.
"""

SINGLE_MODE_USUAL_NOISE = 0.6
"""The fourth eigenvalue of a rigid shape, over the largest that noise gives. Only the excess is a misfit."""

SINGLE_MODE_CAMERA_COST = 6
"""Nats by which each camera may fall short of a rank-3 fit: its prior, and the three constraints of
rigidity.
"""

SINGLE_MODE_STEPS = 7
"""Newton steps from the factorization, which starts in the basin."""

SINGLE_MODE_MAX_WIDTH = 0.15
"""Radians. One angle must be this sharp, or a draw could reach the mode's depth reflection and count twice.
"""

SINGLE_MODE_PAIRS, SINGLE_MODE_BLOCKS = 128, 64
"""Antithetic pairs in a block, and the most blocks, which together cost about as much as a mixture's rounds.
"""

SINGLE_MODE_MIN_VARIANCE = 0.01
"""The least variance of a pair's weight that is believed: a draw far in the tail may be yet to come."""

SINGLE_MODE_LAUNCH = LaunchShapes(cpu=LaunchShape(256, 4, 256), accelerator=LaunchShape(2048, 1024, 512))
SINGLE_MODE_SEARCH_BATCH_FACTOR = 8
"""Problems per launch and per batch of draws. Newton's batches are larger, to fill a CPU's vectors."""

# Pose tables

TABLE_PAGE_SIZE, TABLE_BLOCK_SIZE = 2048, 512
"""The rows drawn at once, which serve a typical matching pair, and those after which a pair may stop."""

TABLE_THINNING = 4
"""Importance draws per row. It halves the variance of the rows' weights, at a cost that all targets share."""

TABLE_GROUP_SIZE = 4
"""Errors are computed from groups of this many rows, so a costly draw of the poses may fill a whole group."""

TABLE_SHAPE_PAGES, TABLE_SINGLE_PAGE_VIEWS = 2, 32
"""The pages that one integral over shapes supplies, and the views from which one page serves most pairs."""

TABLE_MAX_DRAWS, TABLE_MAX_SHAPE_DRAWS = 16384, 32768
"""A pair's rows, beyond which the joint integral is cheaper: over poses, and over shapes."""

TABLE_REFERENCE_TOL, TABLE_MAX_BUDGET_FACTOR = 0.04, 16
"""The tolerance for which those budgets are stated, and the most by which a tighter one multiplies them."""

TABLE_ERROR_INFLATION, TABLE_INFLATION_PER_MISFIT, TABLE_MAX_INFLATED_MISFIT = 1.15, 0.03, 11
"""As `ERROR_INFLATION`. The weights' tails grow heavier with each nat of misfit, up to that limit."""

TABLE_PROJECTION_SLACK = 1.5
"""A pair stops if the rows that it is projected to need exceed its budget by this factor of uncertainty."""

TABLE_MAX_MISFIT = 12
"""Nats below a matching target's value, plus 2 sqrt(rows), within which three stored views' table is trusted.

At noise 0.3, values that seemed converged were up to 1.7 nats low from twice that misfit on, and right
below it.
The limit grows in proportion to the number of stored views, of which a target moves each less.
"""

TABLE_LINE_WIDTH = 1.5
"""A rod whose second eigenvalue is under this multiple of the noise's gets only rough values from its table.

Its views leave its poses and a target's so open that values that seemed converged were up to 0.5 nats low.
"""

TABLE_MISFIT_PER_TOL = 10
"""That limit rises by this many nats per unit of tol, since the missed mass grows gradually with the
misfit.
"""

TABLE_PRUNE_MARGIN, TABLE_MIN_ABSORBED, TABLE_TAIL_COST = 2, 0.45, 7
"""A rough value may be too low by 2 nats, plus 0.45 of its misfit, less the rest of the 7 that unseen poses
cost.

That is the envelope of 14,000 values from one block, at noises from 0.15 to 0.5 with 2 and 3 stored views.
"""

TABLE_ABSORBING_SPREAD = 15
"""The shape's posterior variance at which that fraction is 1/2. Beyond it, the table is too sparse to
prune.
"""

TABLE_MIN_ROWS, TABLE_MAX_UNROLLED_ROWS = 8, 16
"""Shapes keep at least this many rows, so that few sizes compile. Longer sums would compile slowly if
unrolled.
"""

TABLE_POLAR_STEPS = 5
"""Scaled Newton steps toward each draw's best rotation. Any rotation is valid, so it needs no accuracy."""

TABLE_DIRECTION_COUNT, TABLE_PEAK_SEPARATION = 256, 0.6
"""The lattice of viewing directions that is searched, and the largest cosine between its two peaks."""

TABLE_PEAK_STEPS, TABLE_MIN_CURVATURE = 5, 1.0
"""Gauss-Newton steps from each peak, and the curvature at which an undetermined angle is about uniform."""

TABLE_FIRST_FRACTION, TABLE_MIN_FRACTION = 0.625, 0.1
"""The initial weight of the higher peak's component, and the least that adaptation leaves either."""

TABLE_ADAPTATION_STEPS, TABLE_ADAPTATION_DRAWS, TABLE_PRIOR_DRAWS = 2, 256, 2
"""Steps of Tyler's estimator, the draws of each, and the effective draws that the old proposal counts as."""

TABLE_LAUNCH = LaunchShapes(cpu=LaunchShape(1024, 8, 128), accelerator=LaunchShape(2**16, 4096, 2**16))
"""Pairs per launch and per batch. On a CPU, a batch's rows of the table then fit the second-level cache."""

TABLE_OBJECT_LAUNCH = LaunchShapes(cpu=LaunchShape(4, 1, 1), accelerator=LaunchShape(128, 128, 128))
"""Objects per launch and per batch. A page of 8 points takes 250 kB.

An accelerator's sizes are for `TABLE_MIN_ROWS` rows. They shrink in proportion for more, to bound the memory.
"""

# The isotropic scorer

ISOTROPIC_MIN_STAKE = 5e-3
"""A pair with this stake gets the full tol. No smaller probability moves by more than tol / 200."""

ISOTROPIC_NEGLIGIBLE_SHARE = 1e-4
"""A posterior probability below this keeps its rough value. At default tol, larger ones err by more."""

ISOTROPIC_MIN_COARSE_POWER = 14
"""Below this squared gain times rows, most pairs have a stake, so a coarse round would only repeat work."""

ISOTROPIC_TASK = LaunchShapes(cpu=LaunchShape(64, 1, 4), accelerator=LaunchShape(2**14, 1, 512))
"""Evidences in one thread's task: few on a CPU to balance the threads, and many to fill a GPU's launches."""

ISOTROPIC_SHIFT_TASK = LaunchShapes(cpu=LaunchShape(256, 1, 16), accelerator=LaunchShape(256, 1, 16))
"""Pairs in one thread's task of shifted draws. Each task draws its objects' poses anew, so it is larger."""

ISOTROPIC_BOUND_BATCH, ISOTROPIC_SCREEN_BATCH, ISOTROPIC_MAX_JOINED_SIZE = 4096, 2**15, 2**22
"""Pairs per task for the tight and the cheap bound, which fit the cache, and the most coordinates in a
task.
"""

ISOTROPIC_LOW_NOISE_GAIN = 4.5
"""Above this ratio of scale to noise, the rank-3 bound excludes most pairs, and many have a single mode."""

# Standard form

STANDARD_GRID = 2.0**-20
"""Coordinates are rounded to this multiple of the noise, which removes the digits that units alter."""

STANDARD_MANTISSA_BITS = 32
"""Ratios keep this many bits, for the same reason."""

STANDARD_MIN_NOISE_RATIO = 1e-3
"""Noiseless stored views get this multiple of the targets' noise, which adds 1e-6 to the variance."""

STANDARD_MIN_NOISE_TO_SCALE = 1e-5
"""Or this multiple of the scale if that is larger: at higher gains, rounding defeats the search for modes."""

# Pruning

PRUNE_MAX_ERROR = 0.5
"""An estimate with a larger error depends on a few draws and may be far too low, so it is never pruned."""

PRUNE_ERROR_FACTOR = 50.0
"""An estimate must lie this multiple of its variance below the threshold, as its low bias grows with that."""

# Scheduler

SCHEDULER_DROPPED_MASS = 1e-6
"""The total posterior probability that bounds may remove from one target, as `predict_proba` documents."""

SCHEDULER_MIN_STAKE = 1e-3
"""A pair with a stake p(1 - p) of at least this gets the full tol. Below it, p moves by under tol / 1000."""

SCHEDULER_NEGLIGIBLE_SHARE = 1e-5
"""A posterior probability below this needs no accuracy: it is less than the error that stakes allow."""

SCHEDULER_COSTLY_MIN_STAKE = 0.25
"""For costly scorers: the largest stake, so that no probability moves by more than tol / 4."""

SCHEDULER_COSTLY_NEGLIGIBLE_SHARE = 1e-3
"""For costly scorers: a tenth of tol / 4 at the default tol."""

SCHEDULER_COARSE_TOL = 0.3
"""The loosest tolerance. Larger standard errors of importance sampling are themselves unreliable."""

SCHEDULER_HEURISTIC_MARGIN = 3.0
"""Nats added to a heuristic bound, for the mass that a Laplace approximation misses."""

SCHEDULER_APPROXIMATION_MARGIN = 1.0
"""Nats by which a calibrated approximation is discounted in a lower bound on the total mass."""

SCHEDULER_DECIDED_MARGIN = 2.0
"""Nats by which the best pair's approximation must exceed what excludes all others, to need no integral."""

SCHEDULER_CROWDED_COUNT = 256
"""A target with more surviving pairs than this, as unknown correspondences give, gets an extra round."""

SCHEDULER_CROWDED_BATCH = 32
"""The number of highest bounds estimated in that round. Their mass usually excludes most of the others."""

SCHEDULER_REFINEMENT_SLACKS = 1.0, 1.5
"""In each round of refinement, the factor by which an error must exceed its tolerance to be refined.

The second round is for pairs whose coarse value understated their stake, so it ignores small changes.
"""

SCHEDULER_MAX_PAIRS = 2**21
"""The pairs scheduled at once. Each dense array of them takes 16 MB."""

# Scorers

MAX_STORED_SHARE = 0.85
"""If log P(T) missed its share of tol, log P(T, V) makes up for an error of up to this fraction of tol."""

ISOTROPIC_STORED_SHARE = 0.4
"""The fraction of tol given to log P(T). It is computed once, and leaves 0.92 tol for log P(T, V)."""

ISOTROPIC_SCREEN_MARGIN = 30.0
ISOTROPIC_SCREEN_MARGIN_PER_ROW = 4.0
"""The best object's cheap bound is within these nats of the highest, by the residual's chi-square."""

GAUSSIAN_STORED_SHARE = 0.5
"""As `ISOTROPIC_STORED_SHARE`. It is larger because few pairs need the joint integral."""

GAUSSIAN_COARSE_STORED_TOL = 0.08
"""Of the log evidence in an object's first fit. Its poses then serve the screen and all loose tolerances."""

GAUSSIAN_MAX_ROUNDING, GAUSSIAN_ROUNDING_PER_TOL = 0.01, 0.5
"""The limits on the rounding error of one draw in float32. It mostly averages out over the draws."""

GAUSSIAN_USUAL_VIEWS = 8
"""The float type must suit the sum of squares of this many views, so that most worlds compile only one."""

GAUSSIAN_SCREEN_FIRST_STEPS, GAUSSIAN_SCREEN_LATER_STEPS = 1, 29
"""In the screen of all pairs: the steps from each resection, and then from those far from their optimum."""

GAUSSIAN_SCREEN_LINEAR_RADIUS = 15
"""In noises. Up to this RMS radius of a target, one step's quadratic model predicts the rest of the gain."""

GAUSSIAN_SCREEN_LOOKAHEAD = 2
"""A start takes the later steps if this multiple of its predicted gain would make it its pair's best."""

GAUSSIAN_SCREEN_SLACK = 0.5
"""The fraction of a summary's margin that the screen adds. The whole margin is reached by few targets."""

GAUSSIAN_SCREENED_MASS = 1e-3
"""The posterior mass of one target, as the screen estimates it, that gets no integral."""

GAUSSIAN_MAX_TABLE_FLEXIBILITY = 1.5
"""In noises: the RMS spread of a summary's points along its modes. Above it, tables miss mass unnoticed."""

GAUSSIAN_MIN_TABLE_POINTS = 6
"""A target with fewer visible points has more modes than the search for a table's proposal finds."""

GAUSSIAN_MAX_PAIRS = 2**19
"""The pairs scheduled at once. Many targets then share each object's tables."""

GAUSSIAN_CACHE_BYTES = 2**28
"""The memory for conditional shape posteriors that are reused within one call."""

GAUSSIAN_SCREEN_BATCH, GAUSSIAN_TABLE_BATCH, GAUSSIAN_LAPLACE_BATCH, GAUSSIAN_JOINT_BATCH = 2048, 128, 256, 32
"""The pairs in one thread's task at each step: fewer as the cost rises, to balance the threads' loads."""

GAUSSIAN_CHAIN_SWEEPS = 8
"""The sweeps of Markov chains kept for an object with many views. Later rounds reuse them."""

GAUSSIAN_CHAIN_ROUNDS = 32
"""The rounds of draws for such an object: twice the usual, as it has no joint integral to fall back on."""

GAUSSIAN_MIN_TOL = 0.02
"""The tightest tolerance of a sampled integral, for observers whose default tol is meant for quadrature."""

SPHERE_MAX_BATCH_COORDINATES = 2**17
"""The weighted points that one thread's task holds, as each target has its own copy of every shape."""

PROGRAM_RUNS = 16
"""The independent runs in each round: enough for a jackknife standard error."""

PROGRAM_ROUND_SIZES = 64, 64, 128, 256, 256, 256, 512, 512, 512, 512
"""The particles of a run in each round. Most pairs stop after the first, and larger runs have less bias."""

PROGRAM_MAX_GRADIENTS = 4e7
"""An integral that has evaluated this many gradients of a view for each object gets no further round."""

PROGRAM_NEGLIGIBLE_SHARE = 1e-4
"""As `SCHEDULER_NEGLIGIBLE_SHARE`. It is larger because every round of a program takes seconds."""

PROGRAM_MARGIN_LINEAR, PROGRAM_MARGIN_QUADRATIC = 5.0, 20.0
"""The coefficients of the error in a heuristic bound: few runs underestimate both the value and its error."""

# Unknown correspondences

CORRESPONDENCE_MAX_ASSIGNMENTS = 500_000
"""The most assignments of one more view, over all hypotheses of an object. Each may need an integral."""

CORRESPONDENCE_DROPPED_SHARE = 1e-3
"""The fraction of a likelihood left to assignments that are not integrated: far below the default tol."""

CORRESPONDENCE_INTERIM_DROPPED_MASS = 1e-8
"""The mass of hypotheses dropped before the last stored view. Later views may raise their probability."""

CORRESPONDENCE_MAX_PERMUTED_VIEWS = 2**15
"""The permuted targets held at once where every order is scored, which bounds the memory."""

CORRESPONDENCE_SEARCH_TOL = 0.2
"""The tolerance of weights that only select the hypotheses to keep."""

ORDER_MAX_POINTS = 12
"""The most unordered points. With more, annealing too often misses the true order for its error to hold."""

ORDER_RUN_COUNT, ORDER_RUN_SIZE = 16, 64
"""The runs in a round of sampled orders, enough for a jackknife, and the particles in each."""

ORDER_STEPS_PER_LOG = 16
"""Annealing steps for each unit of log(1 + gain^2), at which reweighting adds little to a run's variance."""

ORDER_FREEZING_STEPS, ORDER_FREEZING_RANGE = 96, (6.0, 30.0)
"""Extra steps in this range of gain^2. There the true order gains its mass, and chains can still reach it."""

ORDER_PARENT_VARIANCE, ORDER_PARENT_COUNTS = 0.08, (8, 50)
"""An object's effective number of parent runs is this over tol^2, within the range."""

ORDER_EVIDENCE_TOL_SHARE = 0.7
"""Of the tolerance, for an evidence. With two stored views its error is part of each likelihood's."""

ORDER_POSE_STEPS, ORDER_POSE_STEP_RANGE = 4, (0.4, 3.0)
"""Metropolis steps of a pose, which cost about one sweep of its order, and their lengths in its widths."""

ORDER_MAX_ROUNDS, ORDER_EXTENDED_ROUNDS = 24, 80
"""The budget of one pair or evidence, and its extension while the tolerance is projected to be met."""

ORDER_MIN_TOL = 0.04
"""About the least error that this budget reaches at 12 points."""

ORDER_MIN_SOLID_VIEWS, ORDER_MAX_JOINT_VIEWS = 3, 6
"""The fewest views that fix a shape, and the most that are annealed together. Others are added one by one."""

ORDER_BOUND_ERRORS, ORDER_MAX_BOUND = 5.0, 10.0
"""A pair is taken to be at most this many standard errors, and this many nats, above its estimate."""

ORDER_KNOWN_PRECISION, ORDER_KNOWN_RANGE = 1e11, (1e3, 1e6)
"""A known shape is a prior this precise, for float64's rounding, but within this range times the gain^2."""

# Novelty

NOVELTY_COARSE_TOL = 1.0
"""The tolerance of a new object's likelihood in the first pass, which decides most targets."""

NOVELTY_DECIDED_LOG_ODDS = 12.0
"""Beyond these log odds the probability of novelty is within 1e-5 of 0 or 1, and needs no second pass."""

NOVELTY_MAX_RELATIVE_SPREAD = 0.4
"""Stored shapes are one population if they differ from their mean by under this fraction of its size."""

NOVELTY_MIN_DEGREES_OF_FREEDOM = 5
"""The fewest degrees of freedom from which that spread is estimated."""

# Reconstruction and posteriors

RECONSTRUCTION_BATCH, RECONSTRUCTION_GAUSSIAN_BATCH = 64, 32
"""The objects in one thread's task, each with all of its starting points."""

RECONSTRUCTION_MAX_BATCHED_VIEWS = 6
"""An object with more views takes about as long as a batch of others, so it is a task of its own."""

RECONSTRUCTION_STEPS = 30
"""The optimizer's steps from a posterior draw of many views' poses, which is already near the mode."""

RECONSTRUCTION_ERROR_BAR_DRAWS = 1024
"""The posterior draws behind each error bar, whose variance then has a relative error of about 4%."""

POSTERIOR_TOL = 0.025
"""Proposals for posterior draws are adapted until they estimate the evidence to this standard error."""

POSTERIOR_STORED_TOL = 0.1
"""The same for the stored views of a target's posterior, where they only supply starts and conditionals."""

POSTERIOR_SPHERE_TOL = 0.002
"""The tolerance of each draw's log likelihood: the default of `KnownShapeObserver`."""

POSTERIOR_MIN_TARGET_DRAWS = 64
"""The fewest draws made for one object in one chain, so that its weights can be diagnosed."""

POSTERIOR_MIN_PROGRAM_PROBABILITY = 0.99
"""A program's posterior is of one object, so without a label the target's object must be this probable."""

POSTERIOR_PROCRUSTES_STEPS = 4
"""The iterations of generalized Procrustes analysis, which converges in a few for similar shapes."""

POSTERIOR_PROCRUSTES_DRAWS = 64
"""The draws whose mean defines a posterior's frame. Any frame is valid, so it needs no accuracy."""

POSTERIOR_NUTS_WARMUP, POSTERIOR_NUTS_ACCEPTANCE = 500, 0.9
"""The fewest warm-up steps, and an acceptance rate above NumPyro's 0.8 to suit the curved posterior."""

POSTERIOR_MAX_PAIRED_POINTS, POSTERIOR_PAIRED_NEIGHBORS = 100, 10
"""With more points than the first, each is paired with only this many successors, to bound the memory."""

# The ladder of rules in `sphere`.

SPHERE_TASK_SIZES = 16384, 1024  # The most and fewest pairs in a thread's task: cache against overhead.
SPHERE_ROUNDING_MARGIN = 100  # The search for peaks fails at tolerances within this factor of rounding.
SPHERE_PEAK_BATCH_SIZE = 128  # Pairs whose nodes fit in a CPU's cache.
SPHERE_DRAW_NODES = 32, 64  # Of `sphere_sampler`, for a tolerance above and below `SPHERE_DRAW_ERROR`.
SPHERE_DRAW_ERROR = 0.03  # The relative error with 32 nodes.
SPHERE_DRAW_NEWTON_STEPS = 8  # A view may fit its shape badly, and the start is then far from the peak.

LEBEDEV_DEGREES = 17, 23, 35  # 110, 194 and 434 nodes. A higher degree costs as much as the product rule.
LEBEDEV_MAX_SPREAD = 100  # Beyond this no degree meets even the loosest tolerance.
LEBEDEV_MAX_ERROR = 0.1  # The error formula holds only where it is small.
LEBEDEV_BATCH_SIZE = 64  # Pairs whose nodes fit in a CPU's cache.

PEAK_NEWTON_STEPS = 3  # Enough from the affine start, wherever the peak is the only one.
PEAK_GRID_SPACING = 1.3  # In standard deviations. The four rings then reach 4.5 of them.
PEAK_MAX_DECREMENT = 0.1  # The squared Newton decrement, above which the grid is off center.
PEAK_MAX_VARIANCE = 0.06  # In square radians. A wider peak is too far from Gaussian in the tangent plane.
PEAK_MIN_KAPPA = 20  # Three terms of the asymptotic series then give I0 to 1e-5.
PEAK_MIN_MIRROR_GAP = 12  # Nats: the mirror pose then has under 1e-5 of the mass.
PEAK_MIN_FACE_ON_CURVATURE = 30  # A peak that is its own mirror is nearly quartic below this.
PEAK_MIN_AXIAL_CURVATURE = 50  # Below this a peak spreads into a ring around the longest axis.

# Nodes along each side, and the pairs whose nodes fit in a CPU's cache.
PRODUCT_RULES = (16, 32), (32, 8), (96, 2), (320, 1)
PRODUCT_SEARCH_BATCH_SIZE = 16  # A batch runs until its slowest search ends, so it is small.
PRODUCT_NEWTON_STEPS = 40  # A limit that only searches along a ring reach.
PRODUCT_DUPLICATE_PENALTY = 30  # Nats. A distinct peak this far below the first has no mass.
PRODUCT_STRETCH = 0.85  # Half of n nodes lie within sqrt(n) times this many standard deviations of a peak.

# The randomized rule of `sphere_sampler`.

# Rank-1 lattices by node count. Their even and odd halves are well spread too, as each serves one peak.
SAMPLER_LATTICE_GENERATORS = {32: 7, 64: 19}
SAMPLER_CURVATURE_FLOOR = 0.5  # Times sqrt(spread): about the curvature that matches a quartic peak's width.
SAMPLER_AZIMUTH_STRETCH = 2.0  # Proposal scales in standard deviations, near the minimum of the variance.
SAMPLER_HEIGHT_STRETCH = 2.4
SAMPLER_ROLL_STRETCH = 2.4
SAMPLER_ROLL_NODES = 8  # They integrate a von Mises density to about 1%, which bounds the bias of a draw.
SAMPLER_NEGLIGIBLE_PEAK = 6.0  # Nats below the higher peak. The tails of that peak's proposal cover the rest.

# Population Monte Carlo in `shape_space`.

SHAPE_NODE_COUNT = 32  # An error near 0.025 per view, so 100 views add only 6% to the weights' variance.
SHAPE_NEWTON_STEPS = 3  # For a view that fits its shape, a fourth step does not reduce the variance.
SHAPE_DRAWS_PER_ROUND = 128  # Small, so that an easy problem stops early.
SHAPE_EXTRAPOLATED_PER_ROUND = 16  # Their weights do not count, but their components cover tails and ridges.
# Components take turns among the powers p. A rotation's prior precision is the first times |gain M|^2p: a
# view is linear in an angle up to about |gain M|^-1/2 for a solid, and further for a rod.
SHAPE_MIN_DAMPING, SHAPE_DAMPING_POWERS = 4.0, (0.15, 0.25, 0.35, 0.5)
SHAPE_RIDGE_THICKNESS = 0.02  # Third over first eigenvalue. Many views of a thicker shape leave no ridge.
SHAPE_WIDENINGS = 0, 0.4, 0.7  # In turn: about the fraction removed from the later rows' least precision.
SHAPE_WIDENED_ROWS = 4  # With more such rows the fractions fall as their root, which keeps the overlap.
SHAPE_MIXTURE_ROUNDS = 3  # The rounds in the proposal, whose cost then nears that of 4 views' poses.
SHAPE_MIN_EFFECTIVE_SIZE = 32  # Weights are tempered to a quarter of the draws, so that modes survive.
SHAPE_TEMPERING_RATIO = 0.7  # Between successive powers. Each step about halves the log weights' variance.
SHAPE_TEMPERING_STEPS = 64  # The last power flattens differences of 1e10 nats.
SHAPE_RETENTION_EXPONENT = 4  # Of the power. One step of tempering leaves older components a quarter.
SHAPE_MIN_WARM_UP = 2, 8  # Rounds, with many views and with few: one for the starts, and the rest to explore.
SHAPE_WARM_UP_SCALE = 16  # Rounds times sqrt(views), within that range. Few views leave long ridges.
SHAPE_WARM_UP_FROM_MODES = 4  # Suffices if a search over the poses has supplied the starts.
SHAPE_EXTRAPOLATIONS = 0.5, 4  # Multiples of the deviation from the mean, to reach far along a ridge.
SHAPE_MAX_WARM_UP = 24  # The distance to a mode about halves in each round.
SHAPE_ADAPTED_POWER = 0.6  # The warm-up ends when the weights need at most one step of tempering.
SHAPE_MIN_ROUNDS = 2  # One round is too few draws to estimate a variance.
SHAPE_EQUAL_ROUNDS = 32  # Later rounds get quadratically growing weights.
SHAPE_MAX_ROUNDS = 192  # At `SHAPE_REFERENCE_TOL` or looser. Tighter tolerances get more, as 1 / tol^2.
SHAPE_REFERENCE_TOL = 0.015
SHAPE_FAILURE_ROUNDS = 36  # An error above `SHAPE_FAILURE_ERROR` by then will not reach any tolerance.
SHAPE_FAILURE_ERROR = 0.5
SHAPE_ERROR_FACTOR = 1.25  # The sample variance of heavy-tailed weights is usually too low.
SHAPE_REFLECTION_SHARPNESS = 2.0  # Per conditional standard deviation: as sharp as the proposal can follow.

# Capacities are (first, ratio). Padded views cost only memory, so their ratio is the larger.
SHAPE_VIEW_CAPACITIES = 16, 8
SHAPE_ROW_CAPACITIES = 8, 4
SHAPE_ROW_STEP = 512  # Larger shapes are padded to a multiple of this, since their memory is what counts.
SHAPE_VIEWS_PER_STEP = 4  # Their nodes fit in a CPU's level-2 cache.
SHAPE_BUFFER_VIEWS = 128  # Rounds times padded views in the smallest buffer: 1,024 draws of 16 views.
SHAPE_BUFFER_RATIO = 4  # Between successive buffer sizes, and the fewest rounds in any.
SHAPE_LAUNCH_SIZE = 4  # Problems in a launch on a CPU. Each takes tens of milliseconds.
SHAPE_LAUNCH_MEMORY = 4096  # Of a launch on a CPU, in units of one view's cameras in one round (3.5 kB).

SHAPE_START_DISTORTIONS = 0.05, 0.7  # The range of relative distortions of the broad starts.
SHAPE_START_DISPERSIONS = 0.5, 3.0  # Multiples of the regression's standard errors, which are approximate.
SHAPE_START_MIN_PIVOT = 1e-6  # Of an indefinite metric: a depth of at most 1,000 times the apparent one.
SHAPE_START_OPTIMA = 4  # The best fit, the worst view's two peaks, and one more pose of that view.
SHAPE_START_FIT_STEPS = 25  # A limit: the warm-up finishes the approach to each optimum.
SHAPE_START_MAX_SEARCHED_VIEWS = (
    16  # Random cameras seldom reach a mode of more views, and cost their square.
)
SHAPE_START_SEARCH_FACTOR = 2  # Searches for each start that is kept: about half of them end in a poor mode.
SHAPE_START_SEARCH_STEPS = 32  # Enough to rank the basins. The warm-up finishes the approach.
SHAPE_START_MISFIT = 1.25  # The fourth singular value, relative to the largest that noise alone gives.

# Targets that fit badly, in `shifted_draws`.

SHIFT_MIN_VIEWS = 32  # With fewer, most targets miss the tolerance, and the joint integral is cheap.
SHIFT_DRAWS = 512  # The smallest buffer of `shape_space`, so that no other kernel compiles.
SHIFT_MIN_RESULTANT = 0.7  # Of a stored view's mean direction. Below it, the view has no one narrow mode.
SHIFT_FIT_STEPS = 50  # A limit: the fit only centers a proposal.
SHIFT_PAGE_SIZE = 256  # Draws between checks of the error. One page is enough with very many views.
SHIFT_BATCH_VIEWS = 512  # Targets times (views + points) in a batch, whose arrays then fit in a CPU's cache.
SHIFT_MIN_SEPARATION = 0.2  # The distance between the target's cameras below which two optima are one mode.
SHIFT_NEGLIGIBLE_MODE = 8  # Nats below the better optimum.
SHIFT_SHARPNESS = 8  # Of the partition between two modes. A mode one radian away keeps a share of 2%.
SHIFT_SHAPE_VARIANCE = 3  # Twice the 3/2 of uniform poses, so that the proposal is wider than the posterior.

# Levenberg-Marquardt (modes/least_squares.py)
LM_GAIN_RATIO_EDGES = (0.0, 0.25, 0.6)  # Rejected step, then poor, fair and good quadratic model.
LM_DAMPING_FACTORS = (10.0, 3.0, 1.0, 0.15)  # One for each of those four intervals.
LM_MIN_DAMPING = 1e-12  # Keeps the normal matrix invertible along a common rotation of all cameras.
LM_UNDAMPED_GAIN = 10  # Per unit of damping, so that a heavily damped step does not pass for convergence.

# Bundle adjustment in the plain world (modes/bundle_adjustment.py)
BUNDLE_START_COUNT = 8  # Factorization starts, then as many ambiguous ones: flat shapes have several optima.
BUNDLE_SCREENING_STEPS = 25  # Enough to rank the starts.
BUNDLE_FINAL_STEPS = 200  # For the best start only, so its convergence is cheap.
BUNDLE_INITIAL_DAMPING = 1e-3  # Factorization starts are usually within the quadratic region.
BUNDLE_RELATIVE_TOL = 1e-7  # Of the cost: far below its sampling variation.
BUNDLE_ABSOLUTE_TOL = 1e-13  # Stops exact fits, whose cost is rounding error.

# Pose optimization in a rich world (modes/linearization.py, modes/pose_optimizer.py)
POSE_INITIAL_DAMPING = 0.1  # Random starts are usually outside the quadratic region.
POSE_MARGINAL_TOL = 0.02  # Nats. A proposal needs only an approximate mode.
POSE_JOINT_TOL = 1e-5  # Nats. The joint mode of poses and shape is reported to the user.
POSE_MAX_TRUSTED_DECREASE = 3  # Nats. Far from an optimum, a step can gain far less than its prediction.
POSE_MAX_STEP = 1  # Radians, or log size: the range over which a rotation is roughly linear.
POSE_MIN_BATCH_SIZE = 16  # Fewer rows do not fill the vector registers.
POSE_BATCHES_PER_LAUNCH = 8  # On a CPU. A launch copies this many, however few are in use.
POSE_STEPS_PER_LAUNCH = 5  # Earlier costs do not rank the starts, and later ones are often converged.
POSE_PRUNE_LOOKAHEAD_STEPS = 100  # A start is projected this many steps ahead, since valleys can be long.
POSE_PRUNE_MARGIN = 30  # Nats. A mode this far below the best one has negligible mass.
POSE_MIN_RESIDUAL_FRACTION = 0.2  # Of a view's noise that its pose leaves. It binds at three points or fewer.

# Starts from factorization (modes/starts.py). Scales are by principal axis: depth is the least certain.
START_MIXING_SCALES = (0.25, 0.25, 0.7)  # Of the minor singular vectors, which noise confuses with depth.
START_LINEAR_SCALE = 0.3  # Of a common linear distortion, since the metric upgrade is uncertain.
START_JITTER_SCALES = (0.1, 0.3, 1.0)  # Of independent errors in each camera, for inconsistent views.
START_METRIC_RIDGE = 1e-3  # Toward uniform cameras. It fixes the parameter that two views leave free.
START_MIN_METRIC_EIGENVALUE = 0.02  # Noise can make the estimated metric indefinite.
START_AMBIGUITY_RIDGE = 1e-3  # Keeps the shape's axes defined when the cameras coincide.
START_FLIP_RATE_RANGE = (0.2, 0.8)  # Varies by start, so that both few and many views are reflected.

# Mode search in a rich world (modes/search.py)
SEARCH_STARTS_PER_PARENT = 3  # So the best third of the optima seed the ambiguous starts.
SEARCH_MAX_SWEPT_POINTS = 24  # Each is tried as the outlier. Among more, one point hardly moves the poses.
SEARCH_SHAPE_RIDGE = 1e-2  # Keeps an undetermined depth from dominating the alignment to the prior.
RESECTION_OUTLIER_COUNT = 2  # Candidates, since an outlier can give another point the largest residual.
RESECTION_RIDGES = (1e-4, 0.1)  # Relative and absolute. They keep the affine camera of a flat shape finite.
RESECTION_SQUARINGS = 3  # Variances in the ratio 2 : 1 then have powers in the ratio 256 : 1.
RESECTION_LOG_SIZE_ERROR = 0.3  # Few or uncertain points leave this much error in a resection's size.
RESECTION_MAX_FORESHORTENING = 2.5  # Bounds the size, which an affine fit overstates for a flat shape.
RESECTION_MAX_SIZE_Z_SCORE = 3  # Starts stay where the prior of the log size has its mass.
LEVERAGE_RIDGE = 1e-3  # Keeps a leave-one-out residual finite where a point determines its own fit.
IMPUTATION_SIZE_VARIANCE = 0.2  # Over k: the variance of a view's log radius that its pose causes.
# Relative to the largest eigenvalue. Weak directions enter slowly, since they could impute any value.
IMPUTATION_SHRINKAGE_SCHEDULE = tuple(0.3 * 0.8**index for index in range(16))
POSE_MAX_RIDGE_BEND = 3  # In ridge widths. A mixture covers a ridge this curved without the relative frame.

# Importance sampling in a rich world.
JOINT_MAX_STORED_VIEWS = 5  # With a target that is six poses. Beyond that the modes are too many to find.
# Most problems need only the first, and the rest usually need only more starts. The last has its own kernel.
JOINT_BUDGETS = (
    SamplingBudget(10, 25, 16, 1024, 5, 24, single_round_tol=0.25, max_missed_mass=0.03),
    SamplingBudget(48, 40, 16, 1024, 8, 96),
    SamplingBudget(48, 40, 32, 4096, 6, 120),
)
# Stored views that share few points have modes that few starts reach, and no draws to start from.
STORED_BUDGETS = SamplingBudget(24, 19, 16, 1024, 3, 24, single_round_tol=0.25), *JOINT_BUDGETS[1:]
JOINT_START_DRAWS = 16  # The draws of the stored poses against which a target is resected, for starts.
JOINT_LAPLACE_DRAWS, JOINT_LAPLACE_STEPS = 8, 14  # The same without sampling. Twice the work gains little.
JOINT_LAPLACE_ERROR = 1.0  # Nats: the RMS error without sampling. It serves probabilities under 0.006.
JOINT_SCREEN_DISCOUNT = 0.5  # Nats. The screen's value is more often too high than too low.
JOINT_START_STEPS = 1  # For the target's pose under each draw: enough to rank the draws.
JOINT_PRUNE_MARGIN = 1  # Nats by which a Laplace estimate, summed over the starts, may be too low.
JOINT_MISSED_MASS_TOL = 0.13  # A looser tolerance allows proportionally more missed mass.
JOINT_STACK_SIZE = 40  # Objects per task: enough to batch the search, few enough to occupy every thread.
NEW_VIEW_DRAW_COUNT = 512  # Per round. Uniform weights then give an error near the default tolerance.
# Every pair pays this, and one pose has few modes.
NEW_VIEW_BUDGET = SamplingBudget(3, 12, 4, NEW_VIEW_DRAW_COUNT, 2, 16, stops_early=True)
# A Gaussian belief has no joint integral as a fallback.
NEW_VIEW_RETRY_BUDGET = SamplingBudget(48, 30, 16, 2048, 3, 30)
NEW_VIEW_SINGLE_ROUND_TOL = 0.29  # Just under the gallery's coarse tolerance, which one round can meet.
NEW_VIEW_MIN_BATCH_DRAWS = 32  # Per problem in a cache-sized batch. Fewer do not vectorize well.
NEW_VIEW_MIN_BATCH_BELIEFS = 128  # The same where each draw also loads its own belief.

# Beliefs given draws of the stored poses
BELIEF_BATCH_SIZE, BELIEF_BATCHES_PER_LAUNCH = 32, 4  # One launch takes the draws of a summary.
BELIEF_MIN_PADDED_VIEWS = 8  # All smaller view counts share one compiled kernel.
BELIEF_SUMMARY_DRAWS = 128  # Enough for the first two moments of each point.
BELIEF_SUMMARY_MODES = (
    4  # Uncertain poses deform a shape in few ways. More modes slow the screen of all pairs.
)
BELIEF_FRAME_DRAWS = 32  # Enough for a mean shape that only defines a frame.
BELIEF_PROCRUSTES_ITERATIONS = 2  # Draws of one shape are similar, so their mean converges immediately.
BELIEF_VARIANCE_INFLATION = 2.0  # Of the variance between draws, to cover their tails.
BELIEF_MIN_VARIANCE = 1e-8  # In noise variances. It gives a known shape a finite precision.

# Sequential Monte Carlo over many views in a rich world
SEQUENTIAL_EFFECTIVE_SIZE = 2 * NEW_VIEW_DRAW_COUNT  # Before resampling, so that few draws are duplicated.
SEQUENTIAL_ADAPTATION_TOL = 0.2  # Nats. The proposal for a view adapts until its integral is this accurate.
SEQUENTIAL_MAX_OVERSAMPLING = 24  # Draws per effective draw. It bounds the cost of an ill-fitting view.
SEQUENTIAL_VARIANCE_INFLATION = 2  # Draws with a common ancestor have correlated errors.
SEQUENTIAL_SWEEP_GROWTH = 1.3  # Of the view count between Gibbs sweeps, so that their total cost is linear.
SEQUENTIAL_SPHERE_TOL = 0.05  # Nats. A camera's conditional draw needs only a coarse quadrature.

# Laplace fits and outlier screening (learning/laplace.py, learning/screening.py)
LAPLACE_START_COUNT = 10  # As in the first joint budget.
LAPLACE_SEARCH_STEPS = 30  # More than that budget has, since no sampling corrects an unconverged mode.
LAPLACE_BATCH_ELEMENTS = 2**16  # Problems times k r^2 in one batch. It bounds the memory.
SCREENING_START_COUNT = 2  # Of the first search, which clears most objects.
SCREENING_THRESHOLD = 40.0  # Of a deletion score. By chance, fewer than 1 point in 10^8 exceeds it.
SCREENING_MAX_EXCESS_SQUARES = 10 * SCREENING_THRESHOLD  # Detects an outlier whose error the fit has spread.
SCREENING_MAX_RADIUS_RATIO = 4  # Of the two outermost points. Detects an outlier that the fit has absorbed.
SCREENING_CANDIDATE_COUNT = 3  # The outermost point and the two highest scores. Each costs a mode search.
SCREENING_MAX_FRACTION = 0.08  # Of the points. More outliers than this indicate a wrong model.
SCREENING_MIN_ROUNDS = 2  # So that a small problem can lose two points.

# Rigidity, consistency and sizes (learning/rigidity.py, learning/target_sizes.py), and rigid tracks

RIGIDITY_MAX_PAIRS = 300  # Enough to show the weak correlations of walking people at 20 standard errors.
RIGIDITY_MIN_PAIRS = 6  # Fewer determine no population.
RIGIDITY_MIN_POINTS = 6  # A residual needs two degrees of freedom to have a direction.
RIGIDITY_WEIGHT_STEPS = 12  # Of equalizing the points' noises, enough for a ratio of 10.
RIGIDITY_NULL_DRAWS = 30  # They give the null's standard deviation to 13%.
RIGIDITY_MIN_EFFECT = 1.02  # Of the statistic over its null mean, which is only approximate.
RIGIDITY_MAX_OBJECTS = 30  # Of the held-out fits, whose cost is quadratic in them.
RIGIDITY_HELD_OUT_VIEWS = 90  # Enough for a median.
CONSISTENCY_PARTNERS = 2  # Of each view. A wrong one spoils a pair, but hardly both.
CONSISTENCY_MIN_VIEWS = 9  # Fewer do not determine the usual residual when one is wrong.
CONSISTENCY_MIN_RATIO = 3  # Of the variance of a view's best pair, over the usual one.
CONSISTENCY_JOINT_RATIO = (
    8  # The same with both partners and without its worst point. Real tracks stay under it.
)
UNIT_CHECK_RATIO = 3  # Beyond the range of the stored sizes. Foreshortening and zoom stay within it.
UNIT_CHECK_MAX_VIEWS = 1000  # Enough for a median and a range.
REMOTE_POINT_RATIO = 500  # In sizes of the view: five times the widest prior of a stray point.
GROUP_MIN_SPACING = 0.05  # Closer frames of a track share their errors.
GROUP_MAX_VIEWS = 8  # More add little, since they share the error of the stored shape.
GROUP_ROUGH_ERROR = 3.0  # Nats by which the value of an improbable pair may be too low, in each view.
GROUP_CERTAIN_LOG_ODDS = 9.0  # A group whose best object leads by this needs no accurate values.

# Key views and their spacing (learning/view_selection.py, learning/spacing.py)
KEY_VIEWS_MAX = 100  # They leave the shape 1% of the variance of a target's noise.
KEY_VIEWS_MAX_SPACED = 24  # If views can be near-duplicates. Further ones add mostly correlated errors.
KEY_VIEWS_MAX_CANDIDATES = 1000  # The distance matrix is quadratic in this.
KEY_VIEWS_MIN_RECORDING = 2 * KEY_VIEWS_MAX_SPACED  # Among more views, a valid one has close neighbors.
KEY_VIEWS_ISOLATION_RATIO = 3  # To the median neighbor distance. Such a frame is likely a tracking error.
KEY_VIEWS_ISOLATED_WEIGHT = 1e-3  # So an isolated frame is selected last.
KEY_VIEWS_FIRST_EXPONENT = 4  # On the visible fraction. The first view should be nearly complete.
KEY_VIEWS_OVERLAP_FRACTION = 0.8  # Of the best overlap. Within it, the farthest-point order is kept.
KEY_VIEWS_FULL_OVERLAP = 12  # Six points with two earlier views each determine a pose.
SPACING_MIN = 1e-4  # Closer views are copies.
SPACING_PER_NOISE = 0.5  # Views with independent noise are farther apart than this, relative to their size.
SPACING_MAX_FROM_NOISE = 0.05  # So that a high noise does not merge views from different directions.
SPACING_VARIANCE_RATIO = 0.4  # Near-duplicates show less than this fraction of the noise variance.
SPACING_P_VALUE = 0.02  # Small, since many overlapping distance bands are tested.
SPACING_HEADROOM = 1.001  # So that the pair at the tested distance is itself a near-duplicate.
SPACING_MAX_OBJECTS = 256  # Bounds the cost. They give thousands of pairs.
SPACING_MAX_TESTS = 200  # Bounds the cost. Adjacent bands overlap almost entirely.

# The noise of the plain world (learning/completion.py)
NOISE_MIN_DEGREES_OF_FREEDOM = 5  # With fewer, the noise is uncertain by a factor of two or more.
NOISE_MAX_DEGREES_OF_FREEDOM = 4000  # They determine the noise to about 1%.
NOISE_WORKING_SCALE = 1024.0  # The size of the views, so that their rounding is below any detectable noise.
NOISE_DUPLICATE_TOL = 1e-4  # At that scale: above the rounding, and below any detectable noise.
NOISE_MIN_RATIO = 1e-6  # To the size. Smaller residuals are rounding error.
NOISE_MAX_STACKED_VIEWS = 6  # An object with more views is a large enough task alone.
NOISE_MULTIMODAL_RATIO = 0.05  # To the scale. Below it one mode dominates, and least squares is unbiased.
NOISE_DRAW_COUNT = 256  # Per object. The Monte Carlo error is then far below the statistical one.
NOISE_SCORING_STEPS = 4  # Fisher scoring starts close to the optimum.
NOISE_MAX_LOG_STEP = 0.5  # The information is approximate, so larger steps could overshoot.
NOISE_STEP_TOL = 0.5  # In standard errors of the log noise. Smaller steps are not significant.

# Model selection (learning/model_selection.py). Views have about unit size.
LEARNING_MAX_OBJECTS = 128  # They determine each setting to a few percent.
LEARNING_MAX_COORDINATES = 30_000  # The same bound for objects with many points.
LEARNING_STACK_SIZE = 128  # Objects per task: enough to amortize NumPy's overhead.
LEARNING_GRID = 2.0**-30  # Rounding to it makes the result independent of the unit.
LEARNING_MIN_SIGNAL_FRACTION = 0.01  # Of the views' variance. It keeps the scale positive at a high noise.
LEARNING_INITIAL_NOISE = 0.05  # Low enough that the first fit follows the views more than the prior.
LEARNING_INITIAL_SIZE_SPREAD = 0.3  # Wide enough that the first fit does not take size for shape.
LEARNING_OUTLIER_ROUNDS = 3  # Masking outliers lowers the noise, which can expose smaller ones.
LEARNING_MIN_POINT_REDUNDANCY = 0.1  # Degrees of freedom. A point with fewer has no usable residual.
LEARNING_SETTING_PENALTY = 4  # Nats, for one more parameter.
LEARNING_PENALTY_PER_VIEW = 0.1  # Nats, for the error of the Laplace approximation.
LEARNING_FIXED_SIZE_SPREAD = 1e-6  # It stands for 0, so that fixed sizes need no kernel of their own.
LEARNING_FIXED_SIZE_STEPS = 15  # Fixing the sizes can move the poses far.
LEARNING_POINT_NOISE_P_VALUE = 1e-3  # Strict, since a false positive costs the plain world's fast path.
LEARNING_MIN_CONCENTRATION = 2  # Below it the directions are close to uniform.
LEARNING_NARROW_CONCENTRATION = 5  # Above it the views show little depth, and may not represent targets.
LEARNING_OUTLIER_RATE = 0.02  # Stored views cannot estimate it. It costs an inlier 0.02 nats per term.
LEARNING_NARROW_SIZE_SPREAD = 0.02  # A lower bound, since a short recording hardly changes its distance.
LEARNING_MIN_SIZE_SPREAD = 0.1  # In noises per size: well under the error of one view's size.
LEARNING_NARROW_EXTRA_NOISE = 0.5  # In noises: the median of the errors that narrow views cannot show.
LEARNING_MIN_PRIOR_OBJECTS = 6  # Fewer do not determine a shape prior.
LEARNING_MAX_PRIOR_POINTS = 150  # The cost of a learned prior is cubic in the number of points.
LEARNING_PRIOR_PARAMETER_PENALTY = 1.5  # Nats. Above AIC's 1, since the samples are small.
LEARNING_PRIOR_START_STEPS = 5  # Correlations move the poses only slightly.
LEARNING_MAX_PRIOR_SIZE = 1.3  # Different objects can mimic one much deeper object in other poses.
LEARNING_MAX_MEAN_CONCENTRATION = 25  # Above it the views show too little depth to determine a mean.
LEARNING_MIN_LOG_VARIANCE_RANGE = 1.5  # Smaller differences between points do not offset their penalty.
LEARNING_MAX_RELATIVE_SPREAD = 0.5  # Procrustes alignment makes even unrelated shapes somewhat similar.
LEARNING_POOLED_SPREAD = 0.1  # In scales: the assumed variation between objects whose views are pooled.
LEARNING_MAX_POOLED_VARIANCE = 0.2  # In squared scales. Larger residuals mean that no mean is shared.
LEARNING_MAX_AXIS_MOMENT = 0.9  # Of the pooled directions. Views along one axis do not determine depth.
LEARNING_SHAPES_VARIANCE_FLOOR = 1e-3  # Added to a starting prior, since EM leaves a narrow one slowly.
LEARNING_VIEWS_VARIANCE_FLOOR = 0.01  # The same for the less accurate mean of pooled views.

# Expectation-maximization (learning/updates.py)
EM_MAX_ITERATIONS = 20  # Bounds the cost where the evidence is nearly flat.
EM_POSE_STEPS = 3  # Per iteration. The previous poses are a warm start.
EM_TOL = 0.3  # Nats: far below the penalties.
EM_TOL_PER_VIEW = 0.003  # Nats, since the poses' convergence errors accumulate.
EM_MIN_NOISE = 1e-7  # Below NOISE_MIN_RATIO, so that exact views are detected with finite arithmetic.
EM_POINT_NOISE_PRIOR_COUNT = 8  # Degrees of freedom that shrink each point's noise toward the median.
EM_MAX_SCALE_RATIO = 2  # Per iteration, so that the poses remain a good start.
EM_MAX_SHRINKAGE = 1e3  # Bounds the over-relaxation under a very narrow prior.
EM_RELAXATION_EXPONENT = 0.7  # Below 1, since undoing all of the estimated shrinkage could overshoot.
EM_SIZE_SPREAD_RANGE = (1e-3, 3)  # Zero is a separate model, and the upper end already spans any data.
EM_MAX_DIRECTION_VARIANCE = 0.5  # The small-angle correction fails beyond it.
EM_CONCENTRATION_GRID = (0.1, 200, 100)  # Log-spaced. A shallow shape explains closer views as well.
EM_MEAN_RIDGE = 0.02  # Of the prior covariance: small against the directions that the views determine.
EM_COVARIANCE_RATIO_RANGE = (0.1, 10)  # Bounds the acceleration of the covariance update.

# Tempered sequential Monte Carlo (integrate/smc.py).
SMC_BATCH_SIZE = (
    1024  # Particles per kernel call on a CPU: enough to measure the curvature, and one first round.
)
SMC_ADAPTATION_RATE = 2.0  # The change of the log step size in one move, per unit of excess acceptance.
SMC_RETAINED_ESS = 0.85  # Fraction of the effective size kept per step: high, as one move follows each step.
SMC_MAX_STEPS = 200  # Bounds the run time. The last step jumps to power 1, which `weights_ess` then shows.
SMC_MIN_POWER = 1e-60  # The initial power. At exactly 0, a likelihood of zero would give NaN.
SMC_LOG_INCREMENT_TOL = 0.01  # Any increment of the power is valid, so 1% is precise enough.
SMC_FINAL_MOVES = 3  # At power 1, to separate duplicates before the population is reused for targets.
# A shared latent, such as a noise, moves only as fast as all objects adapt to it. With fewer moves it lags.
SMC_SHARED_MOVES, SMC_SHARED_FINAL_FACTOR = 4, 10  # Moves in each step, and the factor of those at power 1.
SMC_TARGET_ACCEPTANCE = 0.8  # The usual target of step size adaptation in Hamiltonian Monte Carlo.
SMC_INITIAL_STEP_SIZE = 0.5  # In units of 1 / sqrt(curvature), in which leapfrog is unstable above 2.
SMC_MAX_STEP_SIZE = 1.0  # In the same units, so that a jittered step stays below that limit.
SMC_STEP_JITTER = 0.2, 1.4  # Small factors free particles in stiff regions, such as short quaternions.
# Lengths of the trajectories of one move, as fractions of the population's width. The long one travels
# along ridges. The two of minimal length resample the energy, on which the next weights depend.
SMC_TRAJECTORY_LENGTHS = 0.6, 0.0, 0.0
SMC_LEAPFROG_STEPS = 3, 50  # Fewer steps are a random walk. The maximum bounds the cost of a move.
SMC_MIN_REDRAW_ACCEPTANCE = 0.02  # Below this rate, proposals from the prior no longer repay their cost.

# NumPyro programs (programs/).
PROGRAM_PROBE_VIEWS = 3  # Views in the contract check: a first, an interior and a last one.
PROGRAM_DENSITY_TOL = 1e-6  # Two evaluations of one density may differ by rounding, even in float32.
PROGRAM_MIN_PARTICLES = 1024  # Per posterior chain, however few the draws, so that modes are not lost.
PROGRAM_POSTERIOR_MOVES = 10  # At power 1. Returned draws need more decorrelation than an evidence does.
PROGRAM_MAX_DISCRETE_VALUES = 8192  # Joint values of a view's discrete sites. Each costs a run of the view.
PROGRAM_MAX_SHARED_VIEWS = 256  # With shared sites all objects are tempered together, at a quadratic cost.
PROGRAM_STATES = (
    8  # Successive states that each particle leaves for targets. A target moves one in this many.
)
PROGRAM_SHARED_STATES = 2  # With shared sites, runs are larger instead: their equal weights have a bias.
PROGRAM_MAX_LOCAL_ERROR = 0.15  # A first round with more has reweighted the shared latents too far.
PROGRAM_MAP_STARTS = 4  # One from each of the runs with the highest evidence.
PROGRAM_MAP_TOL, PROGRAM_MAP_MEMORY = 1e-13, 30  # L-BFGS needs both to follow the ridge of the depth.
PROGRAM_FLAT_PRIOR = 1e-3  # For maximum likelihood: it only fixes directions that no view constrains.

# The structure of a program (programs/structure.py).
PROGRAM_PROBE_DRAWS = 256  # Prior draws at which a property must hold, so that a rare branch is seen.
PROGRAM_PROBE_STEP = 1e-3  # Of finite differences, relative to a shape or in radians: an error near 1e-6.
PROGRAM_STRUCTURE_TOL = 1e-9  # Relative. Far above float64 rounding, and far below any intended effect.
PROGRAM_CURVATURE_TOL = 1e-4  # The same for quantities that rest on finite differences.
PROGRAM_MAX_NONLINEARITY = 0.4  # Relative to the linear part of a view. Beyond it a shape has several modes.

# Collapsed programs (programs/collapse.py, programs/charts.py, integrate/collapsed_program.py).
PROGRAM_MAX_COLLAPSED_SIZE = 21  # Coordinates left. A mixture over more is inefficient, and slow to compile.
PROGRAM_MAX_DENSE_POINTS = 16  # A dense Hessian of the shape has a cubic cost. Beyond this, tempering wins.
PROGRAM_BLOCK_SIZE, PROGRAM_DENSE_BLOCK_SIZE = 256, 32  # Points whose intermediates fit a CPU's cache.
PROGRAM_SHAPE_STEPS = 2  # Preconditioned steps before the Newton step. Each cuts the distance about fourfold.
PROGRAM_GAUGE_CONCENTRATION = 8.0  # Fixes a free rotation to 0.35 radians, well within a mixture's window.
PROGRAM_GAUGE_STEEPNESS = 6.0  # Per unit slant. A steeper step would be narrower than a mode.
PROGRAM_START_COUNT = 32  # In each pass of the search. With 8, one pair in ten missed a mode.
PROGRAM_START_CANDIDATES = 8  # For each start, of the coordinates that factorization does not give.
PROGRAM_PERTURBED_MODES = 8  # The best results of a pass, whose ambiguous variants start the next.
PROGRAM_SEARCH_STEPS = 30  # Of the quasi-Newton method: two or three for each coordinate.
PROGRAM_MODE_WIDTH = 0.15  # Results within twice this are one mode. A quasi-Newton metric merges too many.
PROGRAM_MEASURED_MODES = 8  # In one launch of Newton's method.
# Solid shapes need only the first. Flat and elongated ones have rings and ridges of poses.
PROGRAM_BUDGETS = (
    SamplingBudget(64, 4, 16, 1024, 3, 16, stops_early=True, single_round_tol=0.15),
    SamplingBudget(128, 2, 32, 4096, 4, 48, stops_early=True, single_round_tol=0.15),
)
PROGRAM_HEAVY_TAIL_FACTOR = (
    1.5  # What needs the second budget understates its error by this, against long runs.
)
PROGRAM_MAX_OMITTED_MASS = 0.3  # One mode that a single start reached gives 0.2. More shows a continuum.
PROGRAM_STORED_SHARE = 0.5  # Of `tol`, for Z(T). It leaves 87% for Z(T, V).
PROGRAM_MAX_PAIRS = 4096  # Scheduled together. Each keeps about 100 kB of modes and mixtures.

# The quasi-Newton search (modes/quasi_newton.py), in radians or prior standard deviations.
QUASI_NEWTON_SPACING = 1e-7  # Of forward differences: near the square root of the rounding error.
QUASI_NEWTON_MIN_CURVATURE = 1e-9  # Nats along a step. Less is rounding.
QUASI_NEWTON_FIRST_STEP = 0.15  # About the width of a mode.
QUASI_NEWTON_MAX_STEP = 0.7  # A longer step could leave the basin.
QUASI_NEWTON_BACKTRACK = 0.3  # The factor of a step that did not raise the density.

# The proposal of a new view's latents (integrate/view_proposal.py).
VIEW_PROPOSAL_DRAWS = 1024  # In each round of adaptation: one for each particle of a first round.
VIEW_PROPOSAL_COMPONENTS = 16  # One pose has few modes, unless outliers let it fit subsets of the points.
VIEW_PROPOSAL_MAX_SIZE = 10  # A view with more coordinates starts from its prior.
VIEW_PROPOSAL_REFERENCE_DRAWS = 128  # Enough for a mean shape that only defines a frame.
VIEW_PROPOSAL_POWER_FACTORS = 1.0, 1.1, 1.25, 1.5, 2.0, 3.0, 5.0  # The increases that each round tries.
VIEW_PROPOSAL_MIN_ESS = 0.1  # As a fraction. Adaptation from fewer draws loses modes.
VIEW_PROPOSAL_IDLE_ROUNDS = 3  # Adaptation ends after this many rounds without an increase.
VIEW_PROPOSAL_MAX_ROUNDS = 48  # Enough for a noise of 1e-6 of the scale.
VIEW_PROPOSAL_SHIFT = 37  # Each round pairs the draws with other particles. Any odd number serves.
