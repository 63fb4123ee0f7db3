# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Can an observer that sees only distances between views be optimal?
#
# It seems that an observer that only compares pictures must do worse than one that reasons in 3D. T. M.
# Breuel's paper *View Based Methods can achieve Bayes-Optimal 3D Recognition* argues that it need not. This
# notebook checks the paper's statements in turn. The main conclusion holds, but three steps need repair.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from presentation import show_images, show_source
from scipy.linalg import null_space
from scipy.stats import ortho_group

import bayesview as bv

# %% [markdown]
# ## Section 2: the Bayes observer
#
# An object has a shape $M$ of $k$ points. A view is its projection by a random camera $A$, plus noise. Given
# the stored views $T_\omega$ of each object $\omega$, the best possible observer names a target $V$ by
#
# $$
# \begin{aligned}
# V &= M A^\top + \sigma \varepsilon, \\
# D(V) &= \arg\max_\omega \iint P(V \mid M, A)\, P(A)\, P(M \mid T_\omega)\, dA\, dM .
# \end{aligned}
# $$
#
# The paper leaves the prior on shapes open, and we take Gaussian points. Its views have no unknown shift,
# which is `known_position=True` in the program.

# %%
show_source(bv.models.unknown_shape, bv.models.known_shape)

# %% [markdown]
# We simulate eight objects of eight points, with three stored views and five targets of each. Each column
# below is one object, with its points joined in order. Its views hardly resemble each other.

# %%
point_count = 8
dimension = 2 * point_count
world = bv.World(noise=0.3, scale=1.0, known_position=True)
scene = world.simulate(8, num_points=point_count, num_views=3, num_targets=5, random_state=0)
rows = {"Stored": scene.views[::3], "Target": scene.targets[::5]}
show_images({name: bv.render(views, style="marked-tubes") for name, views in rows.items()})

bayes = bv.BayesObserver(world).fit(scene.views, scene.labels)
bayes_probabilities = bayes.predict_proba(scene.targets)
print(f"Accuracy of the Bayes observer: {bayes.score(scene.targets, scene.target_labels):.0%}")

# %% [markdown]
# ## Definition 1: a strongly 2D observer
#
# Write a view as one vector of $2k$ coordinates, and let $S(U, V) = \lVert U - V \rVert$ be the Euclidean
# distance between two views. The $N$ stored views of all objects are the *model base*. An observer is
# *strongly 2D* if its decision depends on the target only through its distances from the model base:
#
# $$
# D(V) = f\big(S(V, T_1), \ldots, S(V, T_N)\big).
# $$
#
# It also knows the labels of the stored views and the distances between them. These two tables are all that
# it sees. Views of one object are adjacent, yet no dark blocks stand out: two views of one object are hardly
# closer than views of different objects.

# %%
stored_distances = bv.distances(scene.views, scene.views)
target_distances = bv.distances(scene.targets, scene.views)

figure, (left, right) = plt.subplots(1, 2, figsize=(6, 2.7))
color_limits = {"vmin": 0, "vmax": max(stored_distances.max(), target_distances.max())}
left.imshow(stored_distances, aspect="auto", **color_limits)
figure.colorbar(right.imshow(target_distances, aspect="auto", **color_limits), label="Distance")
left.set(xlabel="Stored view", ylabel="Stored view")
right.set(xlabel="Stored view", ylabel="Target")
plt.show()

# %% [markdown]
# ## Lemma 1: distances fix the vectors up to an isometry
#
# An *isometry* is a map that keeps all distances: a shift, a rotation or a reflection. The lemma says that
# the distances between vectors determine those vectors, apart from one unknown isometry $G$.
#
# Classical multidimensional scaling does the reconstruction. Centring the squared distances gives the
# vectors' inner products, and the eigenvectors of that matrix give coordinates. The lemma holds: the
# distances agree to rounding error.

# %%
centering = np.eye(len(scene.views)) - 1 / len(scene.views)
eigenvalues, eigenvectors = np.linalg.eigh(-centering @ stored_distances**2 @ centering / 2)
embedded_views = (eigenvectors[:, -dimension:] * np.sqrt(eigenvalues[-dimension:])).reshape(scene.views.shape)

distance_error = np.abs(bv.distances(embedded_views, embedded_views) - stored_distances).max()
print(f"Largest error in a distance: {distance_error:.0e}")

# %% [markdown]
# But $G$ acts on all $2k$ coordinates at once. It is no rotation of the picture: it mixes the coordinates of
# different points. The middle row below has the same distances as the top row, and looks nothing like it.
#
# An *anchor* is a stored view whose coordinates are known. The paper notes that $2k + 1$ anchors determine
# $G$. The bottom row undoes $G$ with that many anchors, and the views return, although none of those shown is
# an anchor.

# %%
anchor_count = dimension + 1
homogeneous = np.column_stack([embedded_views.reshape(-1, dimension), np.ones(len(embedded_views))])
inverse_map = np.linalg.solve(homogeneous[:anchor_count], scene.views[:anchor_count].reshape(-1, dimension))
recovered_views = (homogeneous @ inverse_map).reshape(scene.views.shape)

rows = {"True": scene.views, "From distances": embedded_views, "With anchors": recovered_views}
show_images({name: bv.render(views[-6:], style="marked-tubes", extent=4.5) for name, views in rows.items()})

# %% [markdown]
# ## Theorem 1: distances suffice for optimal recognition
#
# If the observer can recover the views, it can hand them to the Bayes observer, and so give the same answers.
# `Strong2DObserver` does that. With anchors the theorem holds, for the probabilities as well as the
# decisions.

# %%
anchors = np.full_like(scene.views, np.nan)
anchors[:anchor_count] = scene.views[:anchor_count]
strong = bv.Strong2DObserver(bv.BayesObserver(world)).fit(stored_distances, scene.labels, anchors=anchors)

difference = np.abs(strong.predict_proba(target_distances) - bayes_probabilities).max()
print(f"Largest difference from the Bayes observer's probabilities: {difference:.0e}")

# %% [markdown]
# ### First repair: it takes one more stored view
#
# The theorem asks for $N \ge 2k$ stored views. But $2k$ points in $2k$ dimensions lie in a hyperplane, as two
# points in a plane lie on a line. A target and its reflection in that hyperplane are equally far from every
# one of them.
#
# We build such a pair. The two views differ, and the Bayes observer scores them differently, but no function
# of these $2k$ distances can tell them apart. One more stored view, off the hyperplane, does. So the
# condition should be $N \ge 2k + 1$.

# %%
model_base = scene.views[:dimension]
normal = null_space((model_base[1:] - model_base[0]).reshape(-1, dimension)).reshape(point_count, 2)
offsets = np.sum((scene.targets - model_base[0]) * normal, axis=(1, 2))
index = np.abs(offsets[scene.target_labels < 5]).argmax()  # Objects 0 to 4 are wholly in model_base.
pair = np.stack([scene.targets[index], scene.targets[index] - 2 * offsets[index] * normal])

show_images({"": bv.render(pair, style="marked-tubes", extent=2.5)}, ["Target", "Its reflection"])
for view_count in (dimension, dimension + 1):
    difference = np.ptp(bv.distances(pair, scene.views[:view_count]), axis=0).max()
    print(f"With {view_count} stored views, their distances differ by up to {difference:.2f}.")
log_likelihoods = bayes.log_likelihood(pair)[:, scene.target_labels[index]]
print("Their log likelihoods under the target's object:", log_likelihoods.round(1))

# %% [markdown]
# ### Second repair: decisions do depend on the isometry
#
# For the case without anchors, the proof assumes that decisions do not change under $G$:
#
# $$
# D(V, T) = D(GV, GT).
# $$
#
# That fails in this world. Views of one rigid object obey a constraint, and mixing the coordinates of
# different points destroys it. When we apply a random $G$ to every view, the distances stay the same and the
# accuracy falls far below what it was.

# %%
rotation = ortho_group(dimension, seed=0).rvs()


def transform_views(views, matrix):
    return (views.reshape(-1, dimension) @ matrix).reshape(views.shape)


mixed_views, mixed_targets = (transform_views(views, rotation) for views in (scene.views, scene.targets))
print("Distances are unchanged:", np.allclose(bv.distances(mixed_targets, mixed_views), target_distances))
mixed_bayes = bv.BayesObserver(world, tol=0.3).fit(mixed_views, scene.labels)
print(f"Accuracy after G: {mixed_bayes.score(mixed_targets, scene.target_labels):.0%}")

# %% [markdown]
# ### Third repair: a weighted distance does not help
#
# The paper suggests that the distance $\sqrt{\sum_i i\,(V_i - T_i)^2}$ removes the unknown rotation. But that
# is the Euclidean distance after coordinate $i$ is multiplied by $\sqrt i$. Rescale, rotate and scale back,
# and every weighted distance is as before.

# %%
weights = np.sqrt(np.arange(1, dimension + 1))
weighted_isometry = weights[:, None] * rotation / weights
mixed_views = transform_views(scene.views, weighted_isometry)

similarity = bv.similarity.Weighted()
is_unchanged = np.allclose(similarity.fit_transform(mixed_views), similarity.fit_transform(scene.views))
print("Weighted distances are unchanged:", is_unchanged)

# %% [markdown]
# ### The isometry can be learned
#
# The proof also works if some procedure can infer $G$, though the paper gives none. The second repair
# suggests one: search for the $G$ under which each object's views look rigid again.
#
# That needs many objects, so we simulate 60, with less noise, in a world that ignores a view's position. The
# observer gets only distances and labels. A part of $G$ stays unknown, but in this world that part changes no
# decision. Nearest neighbour, which picks the object of the closest stored view, gets the same distances.

# %%
clean_world = bv.World(noise=0.1, scale=1.0)
large_scene = clean_world.simulate(60, num_views=3, num_targets=2)
large_stored_distances = bv.distances(large_scene.views, large_scene.views)
large_target_distances = bv.distances(large_scene.targets, large_scene.views)

for name, observer in {
    "Strongly 2D, without anchors": bv.Strong2DObserver(bv.BayesObserver(clean_world)),
    "Nearest neighbour": bv.NearestNeighborObserver(),
}.items():
    observer.fit(large_stored_distances, large_scene.labels)
    print(f"{name}: {observer.score(large_target_distances, large_scene.target_labels):.0%} correct")

# %% [markdown]
# ## Theorem 2: one similarity can hold both views
#
# Appendix B defines a similarity $\mu(V, T)$ by interleaving the digits of all coordinates of both views.
# Nothing is lost, so there is no $G$, and one object's stored views suffice:
#
# $$
# P(V \mid T_1, \ldots, T_r) = f\big(\mu(V, T_1), \ldots, \mu(V, T_r)\big).
# $$
#
# The theorem holds, given exact arithmetic and a rule for signs. We interleave the bits of floating-point
# numbers into one long integer. The result shows how little Definition 1 restricts an observer, since nobody
# would call this number a measure of resemblance.

# %%
views, labels = scene.views[:3], scene.labels[:3]
similarity = bv.similarity.Interleaved().fit(views)
interleaved = bv.InterleavedObserver(bv.BayesObserver(world)).fit(similarity.transform(views), labels)

target_codes = similarity.transform(scene.targets[:3])
expected = bv.BayesObserver(world).fit(views, labels).log_likelihood(scene.targets[:3])
print(f"One similarity has {target_codes[0, 0].bit_length()} bits.")
print(
    "Likelihoods equal the Bayes observer's:", np.allclose(interleaved.log_likelihood(target_codes), expected)
)

# %% [markdown]
# ## The conjecture: a simple combination approaches the optimum
#
# Recovering the views is a device of the proof. The paper expects that, with enough stored views, a linear
# discriminant on some function $g$ of the distances would do about as well:
#
# $$
# \Phi_\omega(V) = \sum_i \alpha_{\omega i}\, g\big(S(V, T_i)\big).
# $$
#
# We try a Gaussian $g$ on five objects. The dashed line is an observer that is told the true shapes, which
# the Bayes observer approaches as it stores more views. The discriminant falls towards that line, but a
# hundred views of each object still leave it well above. [A larger study](../claims.md#convergence) goes up
# to 1,000.

# %%
results = bv.Study(
    bv.World(noise=0.4, scale=1.0),
    [{"kind": "known-shape", "tol": 0.2}, "linear-discriminant", "nearest-neighbor"],
    stimuli={"points": 6},
    task={"objects": 5, "targets": 10},
    sweep={"views.stored": [3, 10, 30, 100]},
    trials=400,
).run()
bv.plots.curves(results, "views.stored", "error_rate", log_x=True)
plt.show()

# %% [markdown]
# ## Section 4: learning takes no more views
#
# The paper says that a strongly 2D observer learns objects as fast as a 3D one. We give both observers the
# views of one object after another, and compare them after the sixth, seventh and eighth. Once the model base
# has $2k + 1$ views, they agree. Before that, the first repair applies.

# %%
views, labels, targets = scene.views, scene.labels, scene.targets[::5]
differences = {}
for view_count in (18, 21, 24):
    stored = views[:view_count]
    strong.fit(bv.distances(stored, stored), labels[:view_count], anchors=anchors[:view_count])
    expected = bv.BayesObserver(world).fit(stored, labels[:view_count]).predict_proba(targets)
    differences[view_count] = np.abs(strong.predict_proba(bv.distances(targets, stored)) - expected).max()
pd.DataFrame({"Stored views": list(differences), "Largest difference in probability": differences.values()})

# %% [markdown]
# ## Sections 5 and 6: what follows for 3D models and for people
#
# Section 5 says that matching to the single best reconstruction is not optimal, even with error bars. That
# holds, and [the notebook on MAP](02_bayes_against_map.py) measures the loss.
#
# Section 6 says that people who beat a "2D ideal observer" need not have 3D models. That holds too: in [the
# notebook on efficiency](08_efficiency.py), a strongly 2D observer beats it.
#
# ## The answer, and its limits
#
# Yes. An observer that sees only distances can give exactly the Bayes observer's answers, so accuracy alone
# cannot show that an observer uses 3D models. It needs $2k + 1$ stored views in general position, and it
# needs $G$, either from anchors or learned from many objects.
#
# - This shows that distances hold enough information. It does not show that any brain or simple network
#   extracts it.
# - Our distances are exact. With [noisy distances](../observers.md#strongly-2d-observers), the views are
#   recovered only approximately.
# - These are numerical checks on simulated cases, not proofs. [The table of claims](../claims.md) names the
#   test for each statement, including those about images and unordered points.
