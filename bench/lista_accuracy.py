"""Computes the table in docs/lista.md: python -m bench.lista_accuracy [bayes | VARIANT ...]"""

import math
import sys
import time

import scipy.integrate
import scipy.special
import scipy.stats
import torch

import pycsx
from pycsx.models.recovery.lista import VARIANTS
from tests.helpers import compute_nmse_db, make_sparse_signals, measure_with_noise

M, N, DENSITY = 250, 500, 0.1


def compute_scalar_mmse(noise_variance, density):
    """Return the MMSE of `x` given `x + noise`, where `x` is Bernoulli times standard normal."""
    total_variance, noise_std = 1 + noise_variance, noise_variance**0.5

    def compute_integrand(r):
        log_slab = math.log(density) + scipy.stats.norm.logpdf(r, scale=total_variance**0.5)
        log_spike = math.log1p(-density) + scipy.stats.norm.logpdf(r, scale=noise_std)
        slab_mean = r / total_variance
        return math.exp(log_slab) * scipy.special.expit(log_spike - log_slab) * slab_mean**2

    # The posterior variance: the slab's own, plus that from not knowing whether x is zero.
    integral, _ = scipy.integrate.quad(compute_integrand, 0, 20 * noise_std, epsabs=0)
    return density * noise_variance / total_variance + 2 * integral


def compute_bayes_nmse_db(snr_db, delta=M / N, density=DENSITY):
    """Return the NMSE at the fixed point of AMP's state evolution with the posterior-mean denoiser.

    It is the Bayes-optimal NMSE for a large Gaussian matrix with unit columns and `delta = m / N`,
    if the fixed point is unique: the iterations from below and from above must meet.
    """
    noise_variance = density / delta * 10 ** (-snr_db / 10)
    errors = [0.0, density]
    for _ in range(200):
        errors = [compute_scalar_mmse(noise_variance + mse / delta, density) for mse in errors]
        if math.isclose(*errors, rel_tol=1e-6):
            return 10 * math.log10(errors[0] / density)
    raise ValueError(f"state evolution has two fixed points, with errors {errors}")


def train_and_score(A, variant, snr_db):
    model, start = pycsx.models.LISTA(A, 16, variant), time.process_time()
    pycsx.fit(model, make_sparse_signals(6000, N, density=DENSITY), snr_db=snr_db)
    seconds, x = time.process_time() - start, make_sparse_signals(5000, N, density=DENSITY)
    with torch.no_grad():
        nmse_db = compute_nmse_db(model(measure_with_noise(A, x, snr_db)), x)
    return f"{nmse_db:.2f} dB ({seconds:.0f} CPU s)"


def compare_on_ill_conditioned_matrix(A):
    U, _, V = torch.linalg.svd(A, full_matrices=False)
    A, x = U * torch.logspace(0, -2, M) @ V, make_sparse_signals(300, N, density=DENSITY)
    path = pycsx.lasso_path(A, measure_with_noise(A, x, 40), torch.logspace(-2, -5, 25))
    lasso_db = min(compute_nmse_db(estimate, x) for estimate in path.x)
    result = train_and_score(A, "lvamp", 40)
    print(f"lvamp, condition 100, SNR 40: {result}; LASSO {lasso_db:.2f} dB")


def main(names):
    torch.manual_seed(0)
    A = torch.nn.functional.normalize(torch.randn(M, N), dim=0)
    for name in names:
        for snr_db in (20, 40, math.inf) if name == "lvamp" else (20, 40):
            if name == "bayes":
                print(f"Bayes-optimal, SNR {snr_db}: {compute_bayes_nmse_db(snr_db):.2f} dB")
            else:
                print(f"{name}, SNR {snr_db}: {train_and_score(A, name, snr_db)}", flush=True)
        if name == "lvamp":
            compare_on_ill_conditioned_matrix(A)


if __name__ == "__main__":
    main(sys.argv[1:] or ["bayes", *VARIANTS])
