"""A hierarchical psychometric function: accuracy as a function of the stimulus level."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import ndtr

SIGMOIDS = {
    "normal": lambda z: ndtr(3.29 * z),
    "logistic": lambda z: jax.nn.sigmoid(5.89 * z),
    "weibull": lambda z: -jnp.expm1(-np.log(2) * jnp.exp(jnp.minimum(4.07 * z, 30))),
}
"""Each equals 1/2 at 0 and rises from 5% to 95% over a width of 1. "weibull" takes log levels."""


def accuracy(level: Array, sigmoid: str, midpoint: Array, width: Array, guess: Array, lapse: Array) -> Array:
    """Return the probability of a correct response at `level`. It rises from `guess` to 1 - `lapse`."""
    return guess + (1 - guess - lapse) * SIGMOIDS[sigmoid]((level - midpoint) / width)


def psychometric(
    level: Array,
    person: Array,
    trials: Array,
    correct: Array | None = None,
    *,
    num_people: int,
    guess: float | None = 0.5,
    sigmoid: str = "normal",
    overdispersed: bool = True,
) -> None:
    """Model counts of correct responses, with one row for each pair of a person and a level.

    The sites `midpoint`, `width`, `guess` and `lapse` have one entry per person, and vary about
    population means. The observed site is `correct`. It is beta-binomial, as in Schütt et al. (2016): the
    accuracy p of a row varies with the standard deviation `overdispersion` * sqrt(p (1 - p)).

    Parameters
    ----------
    level
        The stimulus level (rows,), from -1/2 to 1/2. Higher levels are easier.
    person
        The index (rows,) of the person.
    trials
        The number of trials (rows,).
    correct
        The number of correct responses (rows,), or None to sample it.
    num_people
        The number of people.
    guess
        The accuracy at chance, or None to infer it.
    sigmoid
        "normal", "logistic" or "weibull".
    overdispersed
        If False, `correct` is binomial, and there is no site `overdispersion`.

    Examples
    --------
    >>> import numpy as np
    >>> from numpyro import handlers
    >>> from bayesview import models
    >>> level, person = np.array([-0.5, 0.5, 0.0]), np.array([0, 0, 1])
    >>> trials, correct = np.array([20, 20, 20]), np.array([11, 19, 15])
    >>> with handlers.trace() as sites, handlers.seed(rng_seed=0):
    ...     models.psychometric(level, person, trials, correct, num_people=2)
    >>> sites["midpoint"]["value"].shape
    (2,)
    """

    def sample_per_person(name: str, mean: float, mean_sd: float, sd_scale: float) -> Array:
        population_mean = numpyro.sample(f"{name}_mean", dist.Normal(mean, mean_sd))
        if num_people == 1:
            return jnp.reshape(population_mean, 1)
        population_sd = numpyro.sample(f"{name}_sd", dist.HalfNormal(sd_scale))
        offsets = numpyro.sample(f"{name}_offset", dist.Normal().expand([num_people]))
        return population_mean + population_sd * offsets

    midpoint = numpyro.deterministic("midpoint", sample_per_person("midpoint", 0.0, 0.8, 0.4))
    width = numpyro.deterministic("width", jnp.exp(sample_per_person("log_width", -0.3, 1.1, 0.4)))
    if guess is None:
        guess_rate = jax.nn.sigmoid(sample_per_person("logit_guess", -1.5, 1.5, 0.7))
    else:
        guess_rate = jnp.full(num_people, guess)
    guess_rate = numpyro.deterministic("guess", guess_rate)
    relative_lapse = jax.nn.sigmoid(sample_per_person("logit_lapse", -3.5, 1.3, 0.7))
    lapse = numpyro.deterministic("lapse", (1 - guess_rate) * relative_lapse)
    probability = accuracy(level, sigmoid, midpoint[person], width[person], guess_rate[person], lapse[person])
    probability = jnp.clip(probability, 1e-9, 1 - 1e-9)
    if not overdispersed:
        numpyro.sample("correct", dist.Binomial(trials, probability), obs=correct)
        return
    # The floor of 1e-6 keeps the differences of log gamma functions accurate.
    concentration = (1 + 1e-6) / (numpyro.sample("overdispersion", dist.Beta(1.0, 10.0)) ** 2 + 1e-6) - 1
    counts = dist.BetaBinomial(concentration * probability, concentration * (1 - probability), trials)
    numpyro.sample("correct", counts, obs=correct)
