"""The budgets and constants of the population world. Lengths are in radii of the mean shape."""

# Linearization (linear.py, poses.py)

BATCH_ELEMENTS = 2**19  # Of the latent covariances of a batch of views: 4 MB, which stays near the cache.
FLAT_VARIANCE = (
    100.0  # Stands for a flat prior on position, rotation and size, and leaves 7 digits of float64.
)
DIRECTION_COUNT = 1500  # A spacing of 5 degrees, from which Gauss-Newton converges.
POSE_STEPS = 2  # The linearization integrates over what error remains.
MAX_TURN = 0.5  # In radians: where a linearized rotation is 12% wrong.
MAX_GROWTH = 0.7  # The same bound for a relative step in size.
STRAY_THRESHOLD = 30  # Of a deletion score. Under the world, about 1 point in 10^4 exceeds it.
MAX_STRAYS = 3  # Each costs a pose search. More errors raise the view's dispersion instead.
MAX_CONCENTRATION = 2000  # A spread of 1.3 degrees, for a flat shape, whose tilt is not determined.

# Recordings (recordings.py, messages.py, gallery.py)

MAX_FRAMES = 64  # Of one recording. Its session, not its frames, then limits what it shows.
MAX_EFFECTIVE_FRAMES = 32  # Neighboring frames are correlated, so a recording is worth no more than this.
MIN_DETECTED_FRAMES = 8  # Fewer views cannot show that their order is that of time.
MAX_FRAME_STEP = 0.5  # Of the distance between random views. Independent views give 1.
MIN_JUMP = 5  # In median steps: a cut between recordings, and not a fast movement.
MIN_SPARE_RECORDINGS = 10  # Second recordings, the fewest from which sessions and a calibration are learned.
STRETCH_COUNT = 3  # The fewest that leave two stretches, to learn a session from, when one is held out.
MAX_SIZE_Z_SCORE = 3  # Beyond it, stored views are in another unit than the world that they were given.

# Initialization (initialization.py, em.py)

GROSS_ERROR_RATIO = 6  # Foreshortening and outstretched limbs stay within it.
FACTORIZATION_STEPS = 10  # Of imputing hidden points.
MAX_ELONGATION = 4  # Of the longest axis over the second. A nearly singular metric would give any depth.
KERNEL_LENGTHS = (0.1, 0.2, 0.4, 0.8, 1.6)  # Octaves, from neighboring points to the whole body.
INITIAL_VARIANCE = 3e-4  # Of each kernel: a deformation of 2%. MacKay's update soon forgets it.
INITIAL_SIZE_VARIANCE = 0.01  # Wide enough that the first step does not take size for shape.
PRIOR_SIZE_VARIANCE = 1e-4  # Worth one view. Stored views of one size do not prove that it is exact.
MIN_VARIANCE = 1e-7  # Keeps the covariances invertible beside `FLAT_VARIANCE`.
POOLING_COUNT = 10  # In degrees of freedom: the weight of the other axes and points in a variance.
KERNEL_STEPS = 4  # They only center the priors of the free covariances.
KERNEL_MAX_VIEWS = 300  # Enough for the few parameters of the kernels.
KERNEL_MIN_OBJECTS = 20  # The identity's kernels need individuals, however many views each has.

# Expectation-maximization (em.py)

EM_STEPS = 3  # Further steps fit the stored views better, and held-out ones no better.
EM_TASKS = 8  # Partial sums of the E step. It is fixed, so that rounding does not depend on the threads.
PRIOR_COUNTS = (0.08, 0.5, 0.3)  # The weight of the kernels at each level, in vectors per image coordinate.
POSTURE_PRIOR_COUNT = 2.0  # The same for the pooled covariance in that of one posture.
MEAN_PRIOR_COUNT = 0.3  # In individuals. It damps the mean where views do not determine it.
VIEWS_PER_POSTURE = 5  # Per image coordinate, the fewest that determine a posture's covariance.
MAX_POSTURES = 12  # Twice as many gained nothing on a gait cycle.
DISCOUNT_RATE = 0.33  # The share of identity that is taken as chance, per image coordinate per recording.
MAX_DISCOUNT = 0.5  # With no evidence either way, identity and session are equal.

# Limbs (limbs.py)

LIMB_TREES = 8  # The first is about the skeleton. The others brace it, each with less gain.
LIMB_MAX_PAIRS = 320  # The cost is cubic in them.
LIMB_MAX_VIEWS = 1000  # Enough for the quantiles that select the pairs.
LIMB_LEVELS = 41  # Knots of the map from a length to its normal score.
LIMB_MAX_SCORE = 2.5  # Scores are clipped here, so a wild length is no more than an unusual one.
LIMB_SIZE_STEPS = 10  # Of reweighting, from the median.
LIMB_SIZE_TOLERANCE = 0.15  # In log length: twice the spread between individuals. More is foreshortening.
LIMB_SHRINKAGE = (0.2, 0.05, 0.005)  # Toward a sphere, for individuals, recordings and the many frames.
LIMB_DEGREES_OF_FREEDOM = 10  # Of the Student t. Results change little from 4 to 30.

# Scoring (scoring.py, screening.py, posterior.py)

PAIR_WORK = 2.5e6  # Covariances for each target, times their dimension cubed: about a millisecond.
MIN_CLASSES = 3  # Of individuals with little, some and much stored evidence.
MAX_DISPERSION = 30  # Times the median. Under the world, fewer than 1 view in 10^4 exceeds it.
MISLABEL_LOG_ODDS = 7.0  # Against a label, which is taken to be wrong 1 time in 1,000.
POSTERIOR_MAX_VIEWS = 32  # That are replicated in a tree. The shape's posterior uses all.

# Learning and calibration (learning.py, calibration.py)

LEARNING_MAX_COORDINATES = 160_000  # Bounds the cost: 1,200 views of 68 points, or 4,700 of 17.
LEARNING_FRAME_RANGE = (8, 24)  # Of one recording, which is about what a gait cycle has of distinct ones.
LEARNING_MAX_RECORDINGS = 60  # Of one individual. More say nothing about identity.
MAX_FOLDS = 5  # So that a fold's world has most of the recordings.
MIN_OBJECTS_FOR_STRANGERS = 15  # With fewer, the loss of a fifth makes a fold too poor, and so too cautious.
MAX_FITTED_FOLDS = 3  # Each costs a fit.
MIN_HELD_OUT_RECORDINGS = 100  # They fix a temperature to about 15%, so no further fold is fitted.
MAX_HELD_OUT_RECORDINGS = 200  # Of one fold, so that its cost is linear in the individuals.
HELD_OUT_FRAMES = 12  # Of a held-out recording that are scored alone.
SMALL_GALLERY_DIVISOR = 3  # The harder gallery has this fraction of the recordings.
GAP_SCALE = 5.0  # In nats. Smaller gaps are not compressed.
# The prior of the four weights and of the log of the tracks' factor. It governs if no held-out trial fails,
# as with views of one moment, and is centered on what other moments and days have needed.
CALIBRATION_MEANS = (0.2, 0.02, 0.2, 0.08, 0.0)
CALIBRATION_SPREADS = (0.08, 0.03, 0.15, 0.15, 0.3)
CALIBRATION_MIN_WEIGHT = 1e-3  # Keeps the order of the scores, even if they perform at chance.
NOVELTY_SPREADS = (1.0, 3.0)  # Of the priors on the slope and the offset of novelty.

# The choice of a world (selection.py)

MIN_VISIBLE_SHARE = 0.5  # Of the usual count of points. Views with fewer have too loose a pose to learn from.
MAX_POINTS = 150  # The cost of a view is cubic in the points.
MIN_DEFORMATION_Z_SCORE = 4  # Strict, since a false positive costs the learning of a population.
CLEAR_Z_SCORE = 8  # The null distribution is only approximate, so less than this needs a trial.
CLEAR_DEFORMATION = 0.025  # Of the radius. Trackers and perspective leave rigid bodies under 2%.
CLEAR_SEPARATION = 2  # Below it, rigid fits confuse held-out views.
SPECIES_MAX_DISSIMILARITY = 0.12  # Of the radius: half of what unrelated shapes give.
SPECIES_MIN_VIEWS = 10  # Of each object. With fewer, rigid look-alikes are named better as rigid.
SPECIES_Z_SCORE = 0  # For many views of look-alikes, a population costs little even if they are rigid.
TRIAL_OBJECTS = 16  # With `TRIAL_VIEWS`, it bounds the rigid world's cost to 500 pairs.
TRIAL_VIEWS = 32
TRIAL_TOL = 0.2  # In nats, which is small beside the margin.
TRIAL_MAX_LOSS = 7.0  # In nats: one sure error. It is also the margin, so that one such error is not enough.
