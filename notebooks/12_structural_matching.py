# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Which parts of two views belong together?
#
# Most observers here are told which point of one view is which point of another. This notebook finds such
# *correspondences* from the relations between parts. It takes three cases: parts that split, parts that are
# missing, and landmarks in an unknown order. It needs the `images` extra.
#
# Each method searches for the one match of least cost. In the second and third cases that cost comes from a
# probability model, which we write as a NumPyro program.

# %%
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import log_density
from presentation import show_images
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import bayesview as bv
from bayesview import structure

# %% [markdown]
# ## Parts that split
#
# Here are two drawn hands. The second is rotated, and each of its fingers has two segments where the first
# hand's has one. So no one-to-one match of parts can be right.


# %%
def draw_hand(rotation, spread, segment_count):
    y, x = np.indices((128, 128))
    position = (x - 64 + 1j * (y - 64)) * np.exp(-1j * rotation) - 20j
    image = np.exp(-(abs(position) ** 2) / 250)
    for angle, length in zip([-2.6, -1, 0, 0.9, 1.9], [44, 58, 66, 60, 50], strict=True):
        aligned = position * np.exp(1j * (np.pi / 2 - spread * angle))
        segment_length = (length - 22) / segment_count
        for center in 22 + segment_length * (np.arange(segment_count) + 0.5):
            image += np.exp(
                -(((aligned.real - center) / (0.3 * segment_length)) ** 2 + (aligned.imag / 2.8) ** 2) / 2
            )
    return np.clip(image, 0, 1)


first, second = draw_hand(0, 0.42, 1), draw_hand(0.4, 0.48, 2)
show_images({"": [first, second]}, ["First", "Second"])

# %% [markdown]
# *Many-to-many matching*, after Demirci and others (2004), describes an image by its blobs and ridges. Each
# is a *node* with a position, a description of its appearance, and a mass. A *flow* $f_{ij}$ moves mass from
# node $i$ of one image to node $j$ of the other. The match is the flow and the rigid motion $R$ that need the
# least work:
#
# $$
# \min_{f \ge 0,\, R}\ \sum_{ij} f_{ij}\, c(R x_i, y_j) .
# $$
#
# The cost $c$ grows with the difference between the nodes $x_i$ and $y_j$. Every node must send its mass, but
# it may divide it, and so one part can match several.
#
# In the plot, nodes that exchange mass have one colour and number. Each finger of the first hand is paired
# with several nodes of the second. The dark gaps between fingers are ridges too. The match is not perfect:
# two fingertips join the group of the next finger.

# %%
match = structure.ManyToMany().match(structure.find_blobs(first, 12), structure.find_blobs(second, 20))
print("Nodes in each group:", *(f"{len(sources)}:{len(sinks)}" for sources, sinks in match.groups))
bv.plots.correspondences(first, second, match, ax=plt.subplots(figsize=(6, 3))[1])
plt.show()

# %% [markdown]
# The published method does not use the nodes' positions directly. It fits a tree to the distances between
# them, cuts the tree into paths, and gives each path a direction in a new space. That works for any weighted
# graph, even one with no positions.
#
# Below, each colour is one path. The hands are alike, but their nodes give different trees, and so different
# embeddings. For that reason the default here keeps the positions, and `ManyToMany.published()` has the
# original method.

# %%
_, axes = plt.subplots(2, 2, figsize=(5.5, 4.6))
for (image_ax, embedding_ax), blobs in zip(axes, (match.first, match.second), strict=True):
    tree = structure.fit_tree(cdist(blobs.centres, blobs.centres))
    embedding = structure.spherical_embedding(tree, 2)
    for path in structure.caterpillar(tree):
        nodes = [vertex for vertex in path[1:] if vertex < len(blobs)]
        (line,) = embedding_ax.plot(*embedding[path].T, linewidth=0.8)
        embedding_ax.plot(*embedding[nodes].T, ".", color=line.get_color())
        image_ax.plot(*blobs.centres[nodes].T, ".", color=line.get_color())
    image_ax.set(aspect="equal", xlim=(0, 128), ylim=(128, 0))
    embedding_ax.set_aspect("equal", adjustable="datalim")
axes[0, 0].set(title="Positions in the image", ylabel="First hand")
axes[0, 1].set(title="Embedding of the tree")
axes[1, 0].set(ylabel="Second hand")
plt.show()

# %% [markdown]
# ## Parts that are missing
#
# A *structural description* lists an object's parts, their attributes and their relations. An exact match
# maps every part to a part, and keeps every attribute and relation. It is all or nothing: a stool fits inside
# a chair, but a chair does not fit a stool.

# %%
chair = structure.Description(
    ["seat", "back", "legs"],
    {"on": [("back", "seat"), ("seat", "legs")], "between": [("back", "seat", "legs")]},
    attributes={"shape": ["flat", "flat", "long"]},
)
stool = structure.Description(
    ["top", "post"], {"on": [("top", "post")]}, attributes={"shape": ["flat", "long"]}
)
print("Stool in chair:", structure.exact_matches(stool, chair).mappings)
print("Chair in stool:", structure.exact_matches(chair, stool).mappings)

# %% [markdown]
# A *random description* gives each part, attribute and relation a probability, which it learns from examples.
# Part $i$ is present if $z_i = 1$, and it then has an attribute $a_i$. A *tuple* $t$ is one instance of a
# relation, such as "back on seat". It can hold, $r_t = 1$, only if all of its parts are present:
#
# $$
# \begin{aligned}
# z_i &\sim \text{Bernoulli}(p_i), \\
# a_i \mid z_i = 1 &\sim \text{Categorical}(\theta_i), \\
# r_t &\sim \text{Bernoulli}\Big(q_t \prod_{i \in t} z_i\Big).
# \end{aligned}
# $$
#
# The program has one site for each of those lines, and one of the last kind for each relation.


# %%
def random_description(model):
    is_present = numpyro.sample("parts", dist.Bernoulli(model.presence).to_event(1)) == 1
    shapes = dist.Categorical(model.attributes["shape"].probabilities)
    numpyro.sample("shape", shapes.mask(is_present).to_event(1))
    for relation, tuples in model.tuples.items():
        probabilities = model.tuple_presence[relation] * is_present[tuples].all(1)
        numpyro.sample(relation, dist.Bernoulli(probabilities).to_event(1))


# %% [markdown]
# An observed description $D$ does not say which of its parts is which. A mapping $h$ from the model's parts
# to those of $D$ fixes every $z$, $a$ and $r$. The best mapping is the least surprising one:
#
# $$
# \hat h = \arg\min_h\, -\log P(D, h) .
# $$
#
# After nine chairs and one stool, a seat without a back is possible, but more surprising than a chair. That
# surprise is the *information*, in nats.

# %%
model = structure.learn_description([chair] * 9 + [stool])
for name, description in {"Chair": chair, "Stool": stool}.items():
    best = model.likeliest(description)
    print(f"{name}: {best.mapping}, information {best.information:.3f}")

# %% [markdown]
# `likeliest` searches the mappings by branch and bound, and does not run the program. But it minimises the
# same quantity. Here is the stool as values of the program's sites: a flat seat on long legs, with no back.
# Its information should equal the one above.

# %%
stool_sites = {"parts": [1, 0, 1], "shape": [0, 0, 1], "on": [0, 1], "between": [0]}
stool_sites = {name: np.array(values) for name, values in stool_sites.items()}
log_probability, _ = log_density(random_description, (model,), {}, stool_sites)
print(f"Stool, by the program: information {-log_probability:.3f}")

# %% [markdown]
# ## Landmarks in an unknown order
#
# The same search can find which landmark is which, by treating points as parts and their relative positions
# as relations. The model is as above, except that each tuple also has Gaussian parameters.
#
# The second view below is rotated by 25° in depth and by 70° in the image. Its points are shuffled, and three
# are missing.
#
# Points that were matched have the same number in both views, and an empty circle has no match.

# %%
rng = np.random.default_rng(0)
shape, true_indices = rng.uniform(-1, 1, (20, 3)) * [1, 1, 0.5], rng.permutation(20)[3:]
rotated_shape = Rotation.from_euler("yz", [25, 70], degrees=True).apply(shape)
views = shape[:, :2], rotated_shape[true_indices, :2] + rng.normal(0, 0.01, (17, 2))

mapping = structure.match_landmarks(*views).mapping
correct_count = sum(
    true_indices[second_index] == first_index for first_index, second_index in mapping.items()
)
print(f"{correct_count} of {len(true_indices)} points are matched correctly.")

_, axes = plt.subplots(1, 2, figsize=(6, 3))
for ax, title, view, indices in zip(
    axes, ("First", "Second"), views, (mapping, mapping.values()), strict=True
):
    ax.scatter(*view.T, s=150, facecolors="none", edgecolors="0.6")
    for number, index in zip(mapping, indices, strict=True):
        ax.text(*view[index], number, ha="center", va="center_baseline")
    ax.set(title=f"{title} view", aspect="equal", xlim=(-1.4, 1.4), ylim=(-1.4, 1.4))
    ax.set_axis_off()
plt.show()

# %% [markdown]
# ## The answer, and its limits
#
# Parts belong together when pairing them keeps their relations to the other parts. A flow handles parts that
# split, and a probability for each part handles those that are missing.
#
# - Each method commits to one match, as [MAP commits to one shape](02_bayes_against_map.py). For up to 12
#   points, the Bayes observer can [sum over all matches](../model.md) instead.
# - The program omits parts and tuples that the model does not have. The search charges a fixed cost for each.
# - Relations in the image change as an object turns in depth, so matching gets worse at larger angles.
# - These examples are drawn. [The manual](../structure.md) has results on photographs and on real landmarks.
