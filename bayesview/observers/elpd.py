"""The result of `loo`, as ArviZ's record. Importing this module imports ArviZ, which takes a second."""

import numpy as np
from arviz_stats import utils
from xarray import DataArray

# Later versions of ArviZ have one class for each kind of cross-validation, and `kind` is a property.
_Base = getattr(utils, "ELPDDataLOOKFold", utils.ELPDData)


class HeldOutELPD(_Base):  # type: ignore[misc, valid-type]
    """The log predictive densities `pointwise` (view,) of held-out views, over the space that `kind` names.

    ArviZ's `compare` raises a ValueError that lists the kinds of its arguments, unless they are equal.
    """

    kind = ""

    def __init__(self, pointwise: DataArray, kind: str) -> None:
        super().__init__(
            **({"kind": kind} if _Base is utils.ELPDData else {}),
            elpd=float(pointwise.sum()),
            se=float(np.sqrt(pointwise.size * pointwise.var())),
            p=np.nan,
            n_samples=1,
            n_data_points=pointwise.size,
            scale="log",
            warning=False,
            good_k=np.nan,
            elpd_i=pointwise,
            n_folds=pointwise.size,
        )
        self.kind = kind

    def __str__(self) -> str:
        return f"{self.kind}\nelpd {self.elpd:.2f}, standard error {self.se:.2f}"
