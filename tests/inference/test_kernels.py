"""How the isotropic engine uses the device: launches, transfers, CUDA lowering and precision."""

import re
from collections import Counter
from typing import NamedTuple

import jax
import numpy as np
import pytest

import bayesview as bv
from bayesview.backend import device
from bayesview.backend.compilation import Kernel
from bayesview.inference import tuning

HOT_KERNELS = {
    "_start_mixtures",
    "_run_launch",
    "_integrate_single_modes",
    "draw_statistics",
    "build_pages",
    "_start_pairs",
    "_score_page",
    "_loop_over_batches",
}


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple
    dtype: type


class Recorder:
    def __init__(self, monkeypatch):
        self.launches, self.read_bytes = [], []
        call, device_get = Kernel.__call__, jax.device_get

        def record_launch(kernel, *arguments):
            dtype = np.float64 if jax.config.jax_enable_x64 else np.float32
            self.launches.append(Launch(kernel, arguments, dtype))
            return call(kernel, *arguments)

        def record_read(tree):
            self.read_bytes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(tree)))
            return device_get(tree)

        monkeypatch.setattr(Kernel, "__call__", record_launch)
        monkeypatch.setattr(jax, "device_get", record_read)


@pytest.fixture
def recorder(monkeypatch):
    return Recorder(monkeypatch)


@pytest.mark.parametrize(("object_count", "target_count"), [(1, 8), (4, 8), (4, 250)])
def test_launches_and_transfers_do_not_grow_with_pairs(recorder, object_count, target_count):
    world = bv.World(1.0, 1.0)
    scene = world.simulate(8, num_targets=32)
    observer = bv.BayesObserver(world, tol=0.2, n_jobs=1).fit(
        scene.views[: 3 * object_count], scene.labels[: 3 * object_count]
    )
    recorder.launches.clear(), recorder.read_bytes.clear()
    estimate = observer.estimate_log_likelihood(scene.targets[:target_count])
    assert (estimate.method == "pose_table").all()
    counts = Counter(launch.kernel.__name__ for launch in recorder.launches)
    page_count = counts["_score_page"]
    assert page_count <= 4
    assert counts == {"_start_pairs": 1} | dict.fromkeys(
        ["draw_statistics", "build_pages", "_score_page"], page_count
    )
    # Each page reads back a flag for each object, and the results are read once.
    assert recorder.read_bytes[:-1] == [tuning.TABLE_OBJECT_LAUNCH.cpu.capacity] * page_count
    # No table or per-pair state passes through the host between launches.
    for kernel, arguments, _ in recorder.launches:
        if kernel.__name__ != "build_pages" or not arguments[-1]:
            assert (
                sum(leaf.nbytes for leaf in jax.tree.leaves(arguments) if isinstance(leaf, np.ndarray)) <= 8
            )


def test_hot_kernels_lower_for_cuda_at_full_precision(recorder, monkeypatch):
    world = bv.World(0.1, 1.0)
    scene = world.simulate(2, num_targets=2, random_state=1)
    bv.BayesObserver(world).fit(scene.views, scene.labels).log_likelihood(scene.targets)
    bv.KnownShapeObserver(world).fit(scene.shapes, range(2)).log_likelihood(scene.targets)
    launches = {(launch.kernel.function, launch.arguments[0]): launch for launch in recorder.launches}
    assert {launch.kernel.__name__ for launch in launches.values()} >= HOT_KERNELS
    monkeypatch.setattr(device, "is_accelerator", lambda: True)
    for kernel, arguments, dtype in launches.values():
        # A new function, so that it is traced again, for an accelerator.
        jitted = jax.jit(
            lambda *values, kernel=kernel: kernel.function(*values), static_argnums=kernel.static_argnums
        )
        with device.use_precision(dtype):
            module = jax.export.export(jitted, platforms=["cuda"])(*arguments).mlir_module()
        # A call to LAPACK could deadlock on a CPU, and one to cuSOLVER would synchronize a GPU.
        assert not re.search("custom_call|stablehlo.(cholesky|triangular_solve)", module)
        if dtype == np.float32:
            assert "f64" not in module
        for product in re.findall(r"stablehlo\.dot_general.*", module):
            assert "HIGHEST" in product


@pytest.mark.parametrize("noise", [0.3, 0.01])
def test_backend_without_float64_gives_the_same_values(recorder, monkeypatch, noise):
    world = bv.World(noise, 1.0)
    scene = world.simulate(2, num_targets=1, random_state=1)

    def compute_values():
        return bv.BayesObserver(world).fit(scene.views, scene.labels).predict_proba(scene.targets)

    expected, call = compute_values(), Kernel.__call__

    def launch_on_supported_device(kernel, *arguments):
        assert not jax.config.jax_enable_x64 or jax.config.jax_default_device == jax.devices("cpu")[0]
        return call(kernel, *arguments)

    monkeypatch.setattr(device, "supports_float64", lambda: False)
    monkeypatch.setattr(Kernel, "__call__", launch_on_supported_device)
    np.testing.assert_array_equal(compute_values(), expected)
    assert {launch.dtype for launch in recorder.launches} >= {np.float32 if noise > 0.1 else np.float64}
