"""The time of a pair in the world of a NumPyro program, beside another checkout in the same run.

    python benchmarks/programs.py [PROGRAM ...] [--baseline DIRECTORY] [--noise 0.1] [--seed 0]

Each program simulates objects of 8 points with 3 stored views and one target, and `log_likelihood` scores
every pair. Times are processor seconds of a second call, so they leave out compiling and the stored views.
Tempering to the default tolerance would take the baseline hours. So it runs one round, and each pair's time
is scaled by the square of its error over the default tolerance, which is how its cost grows, but at most by
the 48 rounds' worth of particles that it allows itself. Its values are a check, although it can miss a mode.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesview as bv

TOL, ONE_ROUND_TOL, MAX_SCALING = 0.04, 1e9, 48


def observe_shape(views, spread, noise, sample_cameras=bv.models.uniform_cameras):
    """Sample a Gaussian shape of this `spread`, and observe `views` of it."""
    shape = numpyro.sample("shape", dist.Normal(0, np.array(spread)).expand([views.shape[1], 3]).to_event(2))
    with numpyro.plate("view", len(views)):
        numpyro.sample("views", bv.models.SeenPoints(shape @ sample_cameras().mT, noise), obs=views)


def observe_with_latent_noise(views, noise):
    """Observe `views` under a log-normal noise level."""
    observe_shape(views, 1.0, numpyro.sample("noise", dist.LogNormal(np.log(noise), 0.5)))


def sample_concentrated_cameras():
    """Return cameras within about 45 degrees of one rotation."""
    raw = numpyro.sample("quaternion", dist.Normal(np.array([4.0, 0, 0, 0])).to_event(1))
    w, x, y, z = (raw / jnp.linalg.norm(raw, axis=-1, keepdims=True)).T
    first = jnp.stack([1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)], -1)
    second = jnp.stack([2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)], -1)
    return numpyro.deterministic("camera", jnp.stack([first, second], 1))


PROGRAMS = {
    "flattened": partial(observe_shape, spread=(1, 1, 0.2)),
    "latent_noise": observe_with_latent_noise,
    "concentrated": partial(observe_shape, spread=1.0, sample_cameras=sample_concentrated_cameras),
    "perspective": partial(bv.models.perspective, scale=1.0, distance=6.0),
    "mislabelled": partial(bv.models.mislabelled, scale=1.0, share=0.05),
}


def measure_program(name, noise, tol, views, targets):
    """Return the value, the error and the seconds (3, objects, targets) of each pair."""
    results = []
    for stored in np.reshape(views, (len(targets), 3, -1, 2)):
        observer = bv.BayesObserver(partial(PROGRAMS[name], noise=noise), tol=tol).fit(stored, [0] * 3)
        for target in np.array(targets)[:, None]:
            observer.log_likelihood(target)
            start = time.process_time()
            value, error = observer.log_likelihood(target, return_error=True)
            results.append((value.item(), error.item(), time.process_time() - start))
    return np.transpose(results).reshape(3, len(targets), -1).tolist()


def main():
    """Print a row for each program."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--noise", type=float, default=0.1)
    parser.add_argument("--objects", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return print(json.dumps(measure_program(*json.load(sys.stdin))))
    for name in options.programs:
        program = partial(PROGRAMS[name], noise=options.noise)
        scene = bv.simulate_program(program, options.objects, num_targets=1, random_state=options.seed)
        data = scene.views.tolist(), scene.targets.tolist()
        values, errors, seconds = np.array(measure_program(name, options.noise, TOL, *data))
        row = f"{name}: {1000 * seconds.mean():.0f} ms a pair, {(errors > TOL).sum()} above tol"
        if options.baseline:
            output = subprocess.check_output(
                [sys.executable, __file__, "--worker"],
                input=json.dumps([name, options.noise, ONE_ROUND_TOL, *data]).encode(),
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join([str(options.baseline), os.getenv("PYTHONPATH", "")])},
            )
            expected, spread, baseline = np.array(json.loads(output))
            baseline *= np.clip((spread / np.maximum(errors, TOL)) ** 2, 1, MAX_SCALING)
            scores = (values - expected) / np.hypot(errors, spread)
            row += f"; baseline {baseline.mean():.1f} s, {baseline.sum() / seconds.sum():.0f} times"
            row += f", matching pairs {baseline.trace() / seconds.trace():.0f} times"
            row += f"; over 4 errors below it {(scores < -4).sum()}, above it {(scores > 4).sum()}"
        print(row, flush=True)
    return None


if __name__ == "__main__":
    main()
