"""Other ways to select the LASSO's lam: pycsx's risk estimate on others' paths, and CV."""

import functools
import warnings

import numpy as np
import spams
import torch
from sklearn.linear_model import LassoCV, _cd_fast

from bench import fista, lasso_peers

LAM_DECAY = 0.6
MAX_RISK_RATIO, MAX_DF_FRACTION = 1.1, 0.8  # either ends a path


def estimate_risk(residual_norm, df, m):
    residual_df = np.maximum(m - df, 0.5)
    return residual_norm / residual_df * (1 + 2 / np.sqrt(residual_df))


def select_on_sklearn_path(A, y, tol):
    """Warm starts of the compiled loop beneath `Lasso`, until the risk has passed its minimum."""
    (m, n), best = A.shape, np.zeros((len(y), A.shape[1]))
    gram = A.T @ A if len(y) * 32 >= n else None
    columns, correlations = np.asfortranarray(A), y @ A
    options = 1000, tol, np.random.RandomState(0), False, False

    def select(row):
        x, lam, min_risk = np.zeros(n), np.abs(correlations[row]).max(), np.inf
        for _ in range(30):
            lam *= LAM_DECAY
            if gram is None:
                _cd_fast.enet_coordinate_descent(x, lam, 0, columns, y[row], *options)
            else:
                _cd_fast.enet_coordinate_descent_gram(
                    x, lam, 0, gram, correlations[row], y[row], *options
                )
            support = np.flatnonzero(x)
            residual = y[row] - columns[:, support] @ x[support]
            risk = estimate_risk(np.sqrt(residual @ residual), len(support), m)
            if risk > MAX_RISK_RATIO * min_risk or len(support) > MAX_DF_FRACTION * m:
                break
            if risk < min_risk:
                best[row], min_risk = x, risk

    with warnings.catch_warnings(action="ignore"):
        lasso_peers.map_signals(select, len(y))
    return best


def select_on_spams_path(A, y, df_fraction):
    """The exact path of each signal, up to a given support size."""
    columns, (m, n) = np.asfortranarray(A), A.shape
    design = {"D": columns} if len(y) * 32 < n else {"Q": (A.T @ A).T}
    size, best = round(df_fraction * m), np.zeros((len(y), n))
    for row, signal in enumerate(y[:, :, None]):
        data = design if "D" in design else design | {"q": A.T @ signal}
        options = {"lambda1": 0.0, "L": size, "max_length_path": 2 * size, "numThreads": 1}
        path = spams.lasso(signal, return_reg_path=True, **data, **options)[1]
        used = np.flatnonzero(path.any(axis=1))
        residual_norms = np.linalg.norm(signal - columns[:, used] @ path[used], axis=0)
        risks = estimate_risk(residual_norms, np.count_nonzero(path[used], axis=0), m)
        best[row] = path[:, risks.argmin()]
    torch.set_num_threads(lasso_peers.THREADS)  # SPAMS sets the count for the whole process
    return best


def select_on_fista_path(A, y, step_count):
    """`step_count` steps for each lam. Each signal is scaled so that the batch shares its lams."""
    A, y = torch.from_numpy(A).float(), torch.from_numpy(y).float()
    scale, step_size = (y @ A).abs().amax(dim=1, keepdim=True), fista.estimate_step_size(A)
    y, x, m = y / scale, y.new_zeros(len(y), A.shape[1]), len(A)
    best, min_risk, active = x.clone(), np.full(len(y), np.inf), np.arange(len(y))
    for index in range(1, 30):
        state = x, x, y.new_zeros(len(y), 1)
        for _ in range(step_count):
            state = fista.step_fista(A, y, LAM_DECAY**index, step_size, False, *state)
        x, df = state[0], state[0].count_nonzero(dim=1).numpy()
        risk = estimate_risk((y - x @ A.T).norm(dim=1).numpy(), df, m)
        improves = risk < min_risk[active]
        best[active[improves]], min_risk[active[improves]] = x[improves], risk[improves]
        is_active = (risk < MAX_RISK_RATIO * min_risk[active]) & (df < MAX_DF_FRACTION * m)
        active, x, y = active[is_active], x[is_active], y[is_active]
        if not len(active):
            break
    return (best * scale).numpy()


def select_by_cross_validation(A, y, model):
    with warnings.catch_warnings(action="ignore"):
        return np.stack([model.fit(A, row).coef_ for row in y])


def list_peers(A, y):
    """Each peer's calls, from its cheapest setting to its most accurate."""
    settings = {
        "sklearn/GCV": (select_on_sklearn_path, [1e-2, 1e-3, 1e-4, 1e-5]),
        "spams/GCV": (select_on_spams_path, [0.3, 0.45, 0.6, 0.8]),
        "fista/GCV": (select_on_fista_path, [5, 10, 15, 25, 40]),
    }
    if len(y) == 1:  # it takes over ten times as long as the others
        model = LassoCV(alphas=20, cv=3, fit_intercept=False)
        settings["sklearn/CV"] = select_by_cross_validation, [model]
    return {
        name: [functools.partial(select, A, y, value) for value in values]
        for name, (select, values) in settings.items()
    }
