"""Plots of views, shapes and poses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bayesview import validation
from bayesview.backend.types import FloatArray
from bayesview.data.settings import check_name
from bayesview.data.views import Views, get_coordinate_system, get_point_names
from bayesview.geometry.points import center_points, orient_to_view, select_most_complete_view
from bayesview.inference.integrate import sphere
from bayesview.inference.units import Units
from bayesview.plots import style
from bayesview.world import World

if TYPE_CHECKING:
    from xarray import DataTree

_MAX_PLOTTED_DRAWS = 1000
_MAX_LABELED_POINTS = 40


def views(
    coords: ArrayLike | Views,
    labels: Sequence[object] | np.ndarray | None = None,
    *,
    connect: bool | None = None,
    columns: int = 6,
    ax: Axes | None = None,
) -> Axes:
    """Plot views in a grid, at a common scale, with one color per point.

    Parameters
    ----------
    coords : array_like of shape (n, k, 2), or Views
        The views, with NaN for a missing point. y points up, unless the `y_axis` of a record is "down".
    labels : sequence, optional
        One caption per view. By default, the labels and ids of a `Views` record.
    connect : bool, optional
        Whether to join consecutive points. By default they are joined unless they have names.
    columns : int
        The number of views per row.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import bayesview as bv
    >>> triangles = [[[0, 0], [1, 0], [0, 2]], [[0, 0], [2, 1], [0, 1]]]
    >>> ax = bv.plots.views(triangles, ["a", "b"], ax=Figure().subplots())
    """
    connect = not get_point_names(coords) if connect is None else connect
    if labels is None and isinstance(coords, Views):
        labels = coords.ids if coords.labels is None else list(map("{} {}".format, coords.labels, coords.ids))
    points = validation.validate_points(coords, "views", allow_missing=True)
    present_counts = np.maximum((~np.isnan(points)).sum(1, keepdims=True), 1)
    points = points - np.nansum(points, 1, keepdims=True) / present_counts
    if get_coordinate_system(coords).y_axis == "down":
        points[..., 1] *= -1
    column_count = min(validation.validate_count(columns, "columns"), len(points))
    row_count = -(-len(points) // column_count)
    ax = style.prepare_axes(ax, 0.2 + style.COLUMN_WIDTH / column_count * row_count)
    spacing = 2.3 * np.nanmax(np.abs(points)) or 1
    for index, view in enumerate(points):
        center = spacing * np.array([index % column_count, -(index // column_count)])
        x, y = (view + center).T
        if connect:
            ax.plot(x, y, color="0.6", linewidth=0.8, zorder=1)
        ax.scatter(x, y, c=_get_point_colors(len(view)), s=9, linewidths=0)
        if labels is not None:
            ax.text(
                center[0],
                center[1] - spacing / 2,
                str(labels[index]),
                ha="center",
                **style.get_text_options(7),
            )
    ax.set(
        aspect="equal",
        xlim=(-spacing / 2, spacing * (column_count - 0.5)),
        ylim=(spacing * (0.5 - row_count), spacing / 2),
    )
    ax.set_axis_off()
    return ax


def shape_cloud(
    posterior: "DataTree", *, plane: str = "xz", connect: bool | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the posterior draws of each point of a shape.

    Parameters
    ----------
    posterior : xarray.DataTree
        The result of `BayesObserver.posterior`.
    plane : {"xz", "xy", "zy", "xyz"}
        The coordinates to plot; "xyz" needs 3D axes. x and y are those of the first complete stored view,
        and z is depth. In "xz", the depth ambiguity of two views appears as a ridge for each point.
    connect : bool, optional
        Whether to join consecutive points. By default they are joined, or labeled if they have names.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import bayesview as bv
    >>> world = bv.World(0.02, 1.0)
    >>> scene = world.simulate(1, num_views=2)
    >>> posterior = bv.BayesObserver(world).fit(scene.views, scene.labels).posterior(0)
    >>> ax = bv.plots.shape_cloud(posterior, ax=Figure().subplots())
    """
    check_name(plane, ("xy", "xz", "zy", "xyz"), "plane")
    is_3d = plane == "xyz"
    # Matplotlib has no type stubs for 3D axes.
    axes: Any = style.prepare_axes(ax, 3.2, **({"projection": "3d"} if is_3d else {}))
    if (axes.name == "3d") != is_3d:
        raise ValueError(
            f"plane={plane!r} needs {len(plane)}D axes, but ax has the projection {axes.name!r}."
        )
    shapes = _extract_aligned_shapes(posterior)[..., ["xyz".index(name) for name in plane]]
    colors = _get_point_colors(shapes.shape[1]) * len(shapes)
    axes.scatter(*shapes.reshape(-1, len(plane)).T, c=colors, s=2, alpha=0.3, linewidths=0, rasterized=True)
    medians, point_names = np.median(shapes, 0), np.asarray(posterior["posterior"]["point"]).tolist()
    has_names = not all(str(name).isdecimal() for name in point_names)
    connect = not has_names if connect is None else connect
    axes.plot(*medians.T, color="0.3", linewidth=0.6 * connect, marker=".", markersize=3)
    if has_names and len(point_names) <= _MAX_LABELED_POINTS:
        for name, median in zip(point_names, medians, strict=True):
            axes.text(*median, f" {name}", va="bottom", **style.get_text_options(6))
    axis_labels = ["z (depth)" if name == "z" else name for name in plane]
    style.set_axis_labels(axes, *axis_labels[:2])
    if is_3d:
        axes.set_zlabel(axis_labels[2], **style.get_text_options())
    if posterior.attrs.get("y_axis") == "down" and "y" in plane:
        axes.yaxis.set_inverted(True)
    axes.set_aspect("equal", adjustable="box" if is_3d else "datalim")
    return axes


def viewing_sphere(shape: ArrayLike, view: ArrayLike, world: World, *, ax: Axes | None = None) -> Axes:
    """Plot the log likelihood of a view over viewing directions, with the roll integrated out.

    The projection is equal-area, with the shape's z axis at the center and its y axis at the top.

    Parameters
    ----------
    shape : array_like, shape (k, 3)
        The object.
    view : array_like, shape (k, 2)
        The view.
    world : World
        It supplies `noise` and `known_position`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import bayesview as bv
    >>> shape = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]
    >>> view = [point[:2] for point in shape]
    >>> ax = bv.plots.viewing_sphere(shape, view, bv.World(0.2), ax=Figure().subplots())
    """
    shape_points = validation.validate_points(validation.validate_numbers(shape, "shape")[None], "shape", 3)[
        0
    ]
    view_points = validation.validate_points(validation.validate_numbers(view, "view")[None], "view")[0]
    if len(shape_points) != len(view_points):
        raise ValueError(f"view has {len(view_points)} points, but shape has {len(shape_points)}.")
    units, ax = Units.from_target_noise(world), style.prepare_axes(ax, 2.1)
    azimuth, sin_elevation = np.meshgrid(np.linspace(-np.pi, np.pi, 721), np.linspace(-1, 1, 361))
    radius = np.sqrt(1 - sin_elevation**2)
    directions = np.stack([radius * np.sin(azimuth), sin_elevation, radius * np.cos(azimuth)], -1)
    log_likelihood = sphere.evaluate_directions(
        units.center_and_scale(shape_points), units.center_and_scale(view_points), directions
    )
    image = ax.imshow(
        log_likelihood - log_likelihood.max(),
        origin="lower",
        extent=(-180, 180, -1, 1),
        aspect="auto",
        vmin=-20,
        vmax=0,
        cmap="viridis",
    )
    elevation_ticks = np.array([-90, -45, -20, 0, 20, 45, 90])
    ax.set_xticks(range(-180, 181, 90))
    ax.set_yticks(np.sin(np.radians(elevation_ticks)), map(str, elevation_ticks))
    style.set_axis_labels(ax, "Azimuth (°)", "Elevation (°)")
    colorbar = ax.figure.colorbar(image, ax=ax, extend="min", aspect=18)
    colorbar.set_label("Log likelihood from the peak (nats)", **style.get_text_options(7))
    colorbar.ax.tick_params(labelsize=7)
    return ax


def _extract_aligned_shapes(posterior: "DataTree") -> FloatArray:
    """Return thinned shape draws (draws, k, 3) of `posterior`, in the frame of its most complete view."""
    group, stored_views = posterior["posterior"], np.asarray(posterior["observed_data"]["views"])
    shapes = np.concatenate(np.asarray(group["shape"]))
    stride = len(shapes) // _MAX_PLOTTED_DRAWS + 1
    if group.attrs.get("method") == "laplace":  # A population's draws share its frame, and may have no depth.
        return shapes[::stride]
    shapes = orient_to_view(shapes[::stride], select_most_complete_view(stored_views))
    if group.attrs.get("method") == "tempering":  # A program's draws have arbitrary position and handedness.
        shapes = center_points(shapes)
        depths = shapes[..., 2]
        depths *= np.sign(depths @ np.linalg.svd(depths, full_matrices=False)[2][0])[:, None]
    return shapes


def _get_point_colors(point_count: int) -> list[str]:
    return [style.COLORS[index % len(style.COLORS)] for index in range(point_count)]
