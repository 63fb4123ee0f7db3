"""Plots of many-to-many correspondences."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Ellipse
from matplotlib.transforms import Bbox, TransformedBbox
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from bayesview.io.images import convert_image, convert_to_gray
from bayesview.plots import style
from bayesview.structure.many_to_many import Correspondence


def correspondences(
    first: ArrayLike, second: ArrayLike, match: Correspondence, *, ax: Axes | None = None
) -> Axes:
    """Plot two images side by side, with each matched group of blobs and ridges in one color.

    Groups are also numbered, because the colors repeat after 16. Unmatched nodes are dotted.

    Parameters
    ----------
    first, second : array_like
        The images.
    match : Correspondence
        The result of `ManyToMany.match` for them.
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
    >>> import numpy as np
    >>> image = np.zeros((48, 48))
    >>> image[8:16, 8:16] = image[28:40, 24:36] = 1
    >>> match = bv.structure.ManyToMany().match(image, image.T)
    >>> ax = bv.plots.correspondences(image, image.T, match, ax=Figure().subplots())
    """
    images = [convert_to_gray(convert_image(image)) for image in (first, second)]
    x_offset, height = 1.04 * images[0].shape[1], max(map(len, images))
    width = x_offset + images[1].shape[1]
    ax = style.prepare_axes(ax, 0.1 + style.COLUMN_WIDTH * height / width)
    palette: list[ColorType] = [
        *style.COLORS[1:7],
        *(colormaps["tab20b"](index) for index in (0, 4, 8, 12, 16, 2, 6, 10, 14, 18)),
    ]
    for side, (image, blobs) in enumerate(zip(images, (match.first, match.second), strict=True)):
        extent = (side * x_offset - 0.5, side * x_offset + image.shape[1] - 0.5, len(image) - 0.5, -0.5)
        ax.imshow(image, cmap="gray", vmin=-2, vmax=1.1, extent=extent)  # Low contrast, under the colors.
        clip_box = TransformedBbox(Bbox(np.reshape(extent, (2, 2)).T), ax.transData)
        group_by_node = {
            node: index for index, group in enumerate(match.groups) for node in group[side].tolist()
        }
        for node, (x, y) in enumerate(blobs.centres + np.array([side * x_offset, 0])):
            group_index = group_by_node.get(node)
            color = "0.3" if group_index is None else palette[group_index % len(palette)]
            diameter, stretch = 8**0.5 * blobs.scales[node], blobs.elongations[node] ** 0.5
            ellipse = Ellipse(
                (x, y), diameter * stretch, diameter / stretch, angle=np.degrees(blobs.angles[node])
            )
            ellipse.set(edgecolor=color, facecolor=to_rgba(color, 0 if group_index is None else 0.45))
            ellipse.set(linewidth=0.8, linestyle=":" if group_index is None else "-")
            ax.add_patch(ellipse).set_clip_box(clip_box)
            if group_index is not None:
                ax.text(
                    x, y, str(group_index + 1), ha="center", va="center_baseline", **style.get_text_options(5)
                )
    ax.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    ax.set_axis_off()
    return ax
