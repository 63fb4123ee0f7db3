"""The unit and y direction of records, in fitted and saved observers and in plots."""

from dataclasses import replace

import numpy as np
import pytest
from landmark_files import build_annotation, format_tps, write_coco, write_text
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

import bayesview as bv
from bayesview.similarity import Euclidean, Procrustes

LABELS = np.repeat(list("abcdef"), 2)
OBSERVERS = {
    "coordinates": bv.GRBFObserver(),
    "recognizer": bv.SimilarityRecognizer(bv.NearestNeighborObserver(), Procrustes()),
    "pipeline": make_pipeline(Procrustes(), bv.NearestNeighborObserver()),
}


@pytest.fixture
def records(tmp_path, rng):
    """The same images of height 500, read from TPS and from COCO."""
    views = np.repeat(rng.uniform(50, 450, (6, 7, 2)), 2, axis=0) + rng.normal(size=(12, 7, 2))
    tps_path = write_text(tmp_path / "stored.tps", format_tps(views * [1, -1] + [0, 500], LABELS))
    coco_path = write_coco(
        tmp_path / "targets.json", [build_annotation(view, n) for n, view in enumerate(views)]
    )
    return bv.read_views(tps_path), bv.read_views(coco_path)


@pytest.mark.parametrize("name", OBSERVERS)
def test_targets_are_converted_to_stored_coordinate_system(records, tmp_path, name):
    stored, targets = (replace(views, unit=unit) for views, unit in zip(records, ("mm", "cm"), strict=True))
    observer = OBSERVERS[name].fit(stored, LABELS)
    expected = observer.predict_proba(stored)
    if name != "pipeline":
        observer.save(tmp_path / "observer")
        observer = bv.load(tmp_path / "observer")
    assert_allclose(observer.predict_proba(replace(targets, coords=targets.coords / 10)), expected, atol=1e-5)
    with pytest.raises(ValueError, match="unit 'pixels', but the stored views have 'mm'"):
        observer.predict(records[1])


def test_partial_fit_converts_added_views(records):
    observer = bv.GRBFObserver().fit(records[0]).partial_fit(records[1], LABELS)
    assert_allclose(observer.views_[12:] + np.array([0, 500]), observer.views_[:12])


def test_y_axes_must_agree_where_position_counts(records):
    with pytest.raises(ValueError, match="y axis"):
        bv.SimilarityRecognizer(bv.NearestNeighborObserver(), Euclidean()).fit(records[0]).predict(records[1])
    with pytest.raises(ValueError, match="y axis"):
        bv.distances(*records)


def test_plot_draws_both_y_directions_upright(records):
    offsets = [
        bv.plots.views(views[0], ax=Figure().subplots()).collections[0].get_offsets() for views in records
    ]
    assert_allclose(*offsets, atol=1e-9)
    assert offsets[1][:, 1].argmax() == records[1].coords[0, :, 1].argmin()


@pytest.mark.slow
def test_shape_cloud_follows_y_direction(records):
    posterior = (
        bv.BayesObserver(bv.World(2.0, 100.0)).fit(records[1][:2]).posterior("vole", chains=1, draws=20)
    )
    assert bv.plots.shape_cloud(posterior, plane="xy", ax=Figure().subplots()).yaxis_inverted()
    assert not bv.plots.shape_cloud(posterior, plane="xz", ax=Figure().subplots()).yaxis_inverted()
