"""The Bayes-minus-MAP gap in log loss on paperclips, over the noise and the number of stored views."""

import bayesview as bv

sweep = {"noise": [0.4, 0.6, 0.8], "stored": [1, 2, 4]}
design = {"stimuli": "paperclips", "task": {"objects": 2, "targets": 20}, "sweep": sweep}
study = bv.Study(observers=[{"kind": "bayes", "tol": 0.3}, "map"], reference="MAP", trials=20_000, **design)
results = study.run("figures/.runs/gap")
ax = bv.plots.heatmap(results, "noise", "stored", "log_loss_difference")
ax.figure.savefig("figures/gap.png", dpi=200)
