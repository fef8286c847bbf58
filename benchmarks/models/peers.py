"""The supporting models written for NumPyro's NUTS, non-centered, and BoomSpikeSlab's point-mass sampler."""

import subprocess
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS, init_to_uniform

DRAWS_PER_CHUNK = 25
BOOM_SCRIPT = """
suppressMessages(library(BoomSpikeSlab))
data <- read.csv("data.csv", header = FALSE)
p <- ncol(data) - 1
x <- cbind(1, as.matrix(data[, 1:p]))
y <- data[, p + 1]
prior <- SpikeSlabGlmPriorDirect(rep(0, p + 1), diag(c(1e-2, rep(1e-4, p))), c(1, rep(4.5 / p, p)))
class(prior) <- c("SpikeSlabGlmPrior", class(prior))
seconds <- system.time(fit <- logit.spike(y ~ x - 1, niter = %d, prior = prior, ping = 0, seed = 1,
                                          initial.value = rep(0, p + 1)))
write.table(fit$beta, "draws.csv", sep = ",", row.names = FALSE, col.names = FALSE)
cat(seconds[["user.self"]])
"""


def sample_horseshoe(size, global_scale=1.0):
    tau = numpyro.deterministic("monitored_tau", global_scale * numpyro.sample("tau", dist.HalfCauchy(1.0)))
    local = numpyro.sample("local", dist.HalfCauchy(1.0).expand([size]))
    return tau * local * numpyro.sample("z", dist.Normal().expand([size]))


def build_additive_model(basis, y, size, alpha):
    """Return a model on sufficient statistics, whose cost does not grow with the row count."""
    basis = basis - basis.mean(axis=0)
    y = (y - y.mean()) / y.std()
    root = np.linalg.qr(np.column_stack([basis, y]), mode="r")
    group_count = basis.shape[1] // size

    def model():
        noise = numpyro.deterministic("monitored_noise", numpyro.sample("noise", dist.InverseGamma(0.01, 0.01)))
        scales = numpyro.sample("scales", dist.Gamma(alpha, 0.5).expand([group_count]))
        sds = jnp.sqrt(noise * scales * numpyro.sample("e", dist.Exponential().expand([group_count])))
        z = numpyro.sample("z", dist.Normal().expand([group_count, size]))
        residual = root[:, -1] - root[:, :-1] @ numpyro.deterministic("monitored_b", (sds[:, None] * z).ravel())
        numpyro.factor("y", -len(y) / 2 * jnp.log(noise) - residual @ residual / noise / 2)

    return model


def build_logistic_model(X, y, prior):
    def model():
        size = X.shape[1]
        if prior == "dl":
            psi = numpyro.sample("psi", dist.Gamma(0.1, 0.5).expand([size]))
            slopes = psi * numpyro.sample("z", dist.Laplace().expand([size]))
        else:
            slopes = sample_horseshoe(size)
        intercept = numpyro.deterministic("monitored_a", numpyro.sample("a", dist.Normal(0, 10)))
        numpyro.sample("y", dist.Bernoulli(logits=intercept + X @ numpyro.deterministic("monitored_b", slopes)), obs=y)

    return model


def build_quantile_model(X, y, level):
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    y = (y - np.quantile(y, level)) / np.median(np.abs(y - np.median(y)))

    def model():
        scale = numpyro.deterministic("monitored_scale", numpyro.sample("scale", dist.InverseGamma(0.01, 0.01)))
        intercept = numpyro.deterministic("monitored_a", numpyro.sample("a", dist.Normal(0, 1e4)))
        residual = y - intercept - X @ numpyro.deterministic("monitored_b", sample_horseshoe(X.shape[1]))
        numpyro.factor("y", -len(y) * jnp.log(scale) - jnp.sum(residual * (level - (residual < 0))) / scale)

    return model


def build_process_model(y, family):
    """Return the horseshoe process for evenly spaced points."""
    y = (y - y.mean()) / y.std() if family == "gaussian" else y

    def model():
        first = numpyro.sample("first", dist.Normal(np.log(y.mean()) if family == "poisson" else 0, 5))
        increments = sample_horseshoe(len(y) - 1, 0.03) / np.sqrt(len(y) - 1)
        levels = numpyro.deterministic("monitored_f", jnp.cumsum(jnp.concatenate([first[None], increments])))
        if family == "gaussian":
            sd = numpyro.deterministic("monitored_sd", numpyro.sample("sd", dist.HalfCauchy(1.0)))
            numpyro.sample("y", dist.Normal(levels, sd), obs=y)
        elif family == "poisson":
            numpyro.factor("y", jnp.sum(y * levels - jnp.exp(levels)))
        else:
            numpyro.sample("y", dist.Bernoulli(logits=levels), obs=y)

    return model


def run_nuts(model, warmup, min_draws, seconds):
    """Return one chain's monitored draws and their CPU seconds, excluding compilation and warm-up."""
    kernel = NUTS(model, init_strategy=init_to_uniform(radius=0.5))
    state = kernel.init(jax.random.key(0), warmup, model_args=(), model_kwargs={})

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, state.z

    advance = jax.jit(lambda state: jax.lax.scan(step, state, length=DRAWS_PER_CHUNK))
    for _ in range(warmup // DRAWS_PER_CHUNK):
        state, _ = jax.block_until_ready(advance(state))
    chunks = []
    start = time.process_time()
    while len(chunks) * DRAWS_PER_CHUNK < min_draws or time.process_time() - start < seconds:
        state, chunk = jax.block_until_ready(advance(state))
        chunks.append(chunk)
    cpu_seconds = time.process_time() - start
    draws = jax.jit(jax.vmap(kernel.postprocess_fn((), {})))(jax.tree.map(lambda *x: np.concatenate(x), *chunks))
    monitored = {name: np.asarray(values)[None] for name, values in draws.items() if name.startswith("monitored")}
    return monitored, cpu_seconds


def run_boom(rscript, X, y, iterations):
    """Return the same as `run_nuts`. The inclusion probability is fixed near the true fraction."""
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(Path(directory, "data.csv"), np.column_stack([X, y]), delimiter=",")
        Path(directory, "fit.R").write_text(BOOM_SCRIPT % iterations)
        seconds = float(subprocess.check_output([rscript, "fit.R"], cwd=directory))
        draws = np.loadtxt(Path(directory, "draws.csv"), delimiter=",")
    return {"coefficients": draws[None, iterations // 5 :]}, 0.8 * seconds
