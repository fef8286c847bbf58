"""Gibbs and NUTS samplers of the thesis model's posterior, which share only its data and its priors' settings."""

import time

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.special import k0, k1
from scipy.stats import geninvgauss
lazy import jax
lazy from jax import numpy as jnp
lazy from numpyro.infer import NUTS

from smokecal.calibrate.gaussian_process.kernels import NUGGET

# The order of a draw, in which every lambda follows.
HYPERPARAMETERS = ("rho", "residual_range_km", "residual_variance", "noise_variance", "beta_range_km")
# From 20 steps on, NumPyro restarts the adaptation for the last tenth, which leaves a far too large step size.
NUTS_WARMUP = 19


def compute_matern(x):
    x = np.maximum(x, 1e-12)
    return x * x * k0(x) / 2 + x * k1(x)


class PlainGibbs:
    """Wei's sweep, with corrected conditionals: one field, one hour's residual or one scalar at a time."""

    def __init__(self, sampler, state, rng):
        self.rng = rng
        self.priors = sampler.priors
        self.distances = sampler.sites.distances
        self.groups = np.repeat(np.arange(len(sampler.sizes)), sampler.sizes)
        self.is_observed = ~sampler.gaps.T
        self.x = np.ascontiguousarray(sampler.design.transpose(1, 2, 0) * self.is_observed, float)
        self.squares = (self.x**2).sum(axis=1)
        self.y = np.nan_to_num(sampler.readings.T)
        residual = state.residual
        start = sampler.record_state(state)
        self.beta = start["beta"].copy()
        self.lambdas = start["lambda"].copy()
        self.beta_range_km = start["beta_range_km"]
        self.rho = residual.rho
        self.residual_range_km = residual.range_km
        self.variance = residual.variance
        self.noise_variance = residual.noise_variance
        self.unit_variances = self.priors.get_amplitude_scales(len(self.lambdas)) ** 2
        # The residual field starts from its exact conditional, as everything else starts from the posterior.
        residuals = state.values - np.einsum("skt,ks->st", sampler.design, self.beta)
        self.field = np.ascontiguousarray(residual.draw_field(rng.standard_normal, residuals).T)

    def compute_correlation(self, range_km):
        upper = np.triu_indices(len(self.distances), 1)
        matrix = np.zeros_like(self.distances)
        matrix[upper] = compute_matern(self.distances[upper] / range_km)
        return matrix + matrix.T + (1 + NUGGET) * np.eye(len(matrix))

    def run_sweep(self):
        """Update every variable once, and return `HYPERPARAMETERS` followed by the lambdas."""
        remainder = (self.y - self.field) * self.is_observed - np.einsum("kts,ks->ts", self.x, self.beta)
        forms = self.update_coefficients(remainder)
        self.update_field(remainder)
        self.update_hyperparameters(remainder, forms)
        return [self.rho, self.residual_range_km, self.variance, self.noise_variance, self.beta_range_km, *self.lambdas]

    def update_coefficients(self, remainder):
        """Draw the coefficients and lambdas, updating the noise `remainder`. Return each group's quadratic form."""
        precision = np.linalg.inv(self.compute_correlation(self.beta_range_km))
        for k, x in enumerate(self.x):
            score = np.einsum("ts,ts->s", x, remainder) + self.squares[k] * self.beta[k]
            total = (precision / self.lambdas[self.groups[k]] + np.diag(self.squares[k])) / self.noise_variance
            new = self.draw_normal(np.linalg.cholesky(total), score / self.noise_variance)
            remainder -= x * (new - self.beta[k])
            self.beta[k] = new
        forms = np.bincount(self.groups, np.einsum("ka,ab,kb->k", self.beta, precision, self.beta))
        for j, count in enumerate(np.bincount(self.groups) * len(self.distances)):
            mean = self.unit_variances[j] * self.draw_gig(-0.5, 1, 2 * self.lambdas[j] / self.unit_variances[j])
            self.lambdas[j] = self.draw_gig(1 - count / 2, 2 / mean, forms[j] / self.noise_variance)
        return forms

    def update_field(self, remainder):
        """Draw the residual field one hour at a time, updating the noise `remainder`."""
        time_count = len(self.y)
        remainder += self.field * self.is_observed
        innovation_precision = np.linalg.inv(self.compute_correlation(self.residual_range_km)) / (
            self.variance * (1 - self.rho**2)
        )
        roots = {}
        for t in range(time_count):
            is_interior = 0 < t < time_count - 1
            key = is_interior, self.is_observed[t].tobytes()
            if key not in roots:
                roots[key] = np.linalg.cholesky(
                    (1 + is_interior * self.rho**2) * innovation_precision
                    + np.diag(self.is_observed[t] / self.noise_variance)
                )
            neighbor_sum = (self.field[t - 1] if t else 0) + (self.field[t + 1] if t < time_count - 1 else 0)
            self.field[t] = self.draw_normal(
                roots[key], remainder[t] / self.noise_variance + self.rho * innovation_precision @ neighbor_sum
            )
        remainder -= self.field * self.is_observed

    def update_hyperparameters(self, remainder, forms):
        rng = self.rng
        priors = self.priors
        shape = priors.variance_shape + (self.is_observed.sum() + self.beta.size) / 2
        sum_of_squares = np.vdot(remainder, remainder) + np.sum(forms / self.lambdas)
        self.noise_variance = (priors.variance_scale + sum_of_squares / 2) / rng.gamma(shape)
        innovations = self.compute_innovations(self.rho)
        form = np.sum(innovations @ np.linalg.inv(self.compute_correlation(self.residual_range_km)) * innovations)
        self.variance = (priors.variance_scale + form / 2) / rng.gamma(priors.variance_shape + self.field.size / 2)
        self.rho = self.run_metropolis_step(
            self.rho, self.compute_rho_log_density, 2.4 * (1 - self.rho**2) / np.sqrt(2 * self.field.size)
        )
        self.residual_range_km = self.update_range(
            self.residual_range_km, self.compute_innovations(self.rho) / np.sqrt(self.variance), 0.05
        )
        standardized = self.beta / np.sqrt(self.noise_variance * self.lambdas[self.groups, None])
        self.beta_range_km = self.update_range(self.beta_range_km, standardized, 0.015)

    def compute_innovations(self, rho):
        return np.vstack([self.field[:1], (self.field[1:] - rho * self.field[:-1]) / np.sqrt(1 - rho**2)])

    def compute_rho_log_density(self, rho):
        if abs(rho) >= 1:
            return -np.inf
        jacobian = -(self.field.size - self.field.shape[1]) / 2 * np.log(1 - rho**2)
        return jacobian + self.compute_field_log_density(
            self.compute_innovations(rho) / np.sqrt(self.variance), self.residual_range_km
        )

    def compute_field_log_density(self, rows, range_km):
        factor = cho_factor(self.compute_correlation(range_km))
        return -len(rows) * np.log(np.diag(factor[0])).sum() - np.trace(cho_solve(factor, rows.T @ rows)) / 2

    def update_range(self, range_km, rows, step):
        def compute_log_density(log_range):
            return (
                self.compute_field_log_density(rows, np.exp(log_range))
                + self.priors.compute_range_log_density(log_range)[0]
            )

        return np.exp(self.run_metropolis_step(np.log(range_km), compute_log_density, step))

    def run_metropolis_step(self, value, compute_log_density, step):
        proposal = value + step * self.rng.standard_normal()
        log_ratio = compute_log_density(proposal) - compute_log_density(value)
        return proposal if np.log(self.rng.random()) < log_ratio else value

    def draw_normal(self, root, score):
        whitened = solve_triangular(root, score, lower=True, check_finite=False) + self.rng.standard_normal(len(score))
        return solve_triangular(root, whitened, lower=True, trans="T", check_finite=False)

    def draw_gig(self, order, a, b):
        return geninvgauss.rvs(order, np.sqrt(a * b), scale=np.sqrt(b / a), random_state=self.rng)


def run_gibbs(sampler, initial_states, seconds, seed):
    """Return each chain's (draw, hyperparameter) draws from about `seconds` of CPU time, and the exact time."""
    rngs = np.random.default_rng(seed).spawn(len(initial_states))
    chains = [PlainGibbs(sampler, state, rng) for state, rng in zip(initial_states, rngs, strict=True)]
    return [collect_draws(chain.run_sweep, seconds) for chain in chains]


def run_nuts(sampler, initial_states, seconds, seed, variances):
    """Return the same as `run_gibbs`. Compilation and the adaptation of the one step size are not timed."""
    jax.config.update("jax_enable_x64", True)
    compute_potential = _build_potential(sampler)
    kernel = NUTS(
        potential_fn=compute_potential, inverse_mass_matrix=variances, adapt_mass_matrix=False, step_size=0.06
    )
    positions = [to_nuts_position(sampler, state) for state in initial_states]
    state = kernel.init(jax.random.PRNGKey(seed), NUTS_WARMUP, positions[0])
    step = jax.jit(lambda state: kernel.sample(state, (), {}))
    for _ in range(NUTS_WARMUP):
        state = jax.block_until_ready(step(state))

    def draw_hyperparameters():
        nonlocal state
        state = step(state)
        position = np.asarray(state.z)
        log_range, artanh_rho, log_innovation, log_noise, log_beta_range = position[:5]
        variance = np.exp(log_innovation) * np.cosh(artanh_rho) ** 2
        lambdas = np.exp(2 * position[5 : 5 + len(sampler.sizes)] - log_noise)
        return [np.tanh(artanh_rho), np.exp(log_range), variance, np.exp(log_noise), np.exp(log_beta_range), *lambdas]

    evaluate_potential = jax.jit(jax.value_and_grad(compute_potential))
    chains = []
    for position in map(jnp.asarray, positions):
        energy, gradient = jax.block_until_ready(evaluate_potential(position))
        state = state._replace(z=position, potential_energy=energy, z_grad=gradient)
        chains.append(collect_draws(draw_hyperparameters, seconds))
    return chains


def collect_draws(draw, seconds):
    """Return the stacked results of calling `draw` for about `seconds` of CPU time, and the exact time."""
    draws = []
    start = time.process_time()
    while time.process_time() - start < seconds:
        draws.append(draw())
    return np.array(draws), time.process_time() - start


def to_nuts_position(sampler, state):
    amplitudes = state.coefficients.amplitudes
    whitened = state.coefficients.whitened
    standardized = whitened / np.repeat(amplitudes, sampler.sizes)[:, None]
    # A diagonal mass matrix does better with the innovations' variance than with the field's.
    point = state.residual.parameters + np.array([0, 0, np.log(1 - state.residual.rho**2), 0])
    scalars = [*point, np.log(state.coefficients.range_km), *np.log(amplitudes)]
    return np.concatenate([scalars, standardized.ravel(), state.values[sampler.gaps]])


def _build_potential(sampler):
    """Return the negative log posterior, with non-centered fields, a marginalized residual and gaps as parameters."""
    priors = sampler.priors
    site_count, column_count, _ = sampler.design.shape
    design = jnp.asarray(sampler.design, float)
    group_count = len(sampler.sizes)
    gaps = np.nonzero(sampler.gaps)
    readings = jnp.asarray(np.nan_to_num(sampler.readings))
    # JAX has no Bessel K, so the correlation is a cubic through a table of it, within 1e-10.
    nodes = np.linspace(-16, 8, 4801)
    cubics = jnp.asarray(CubicSpline(nodes, compute_matern(np.exp(nodes))).c)
    log_distances = np.log(np.maximum(sampler.sites.distances, 1e-9))

    def compute_correlation(log_range):
        x = jnp.clip(log_distances - log_range, nodes[0], nodes[-2])
        index = ((x - nodes[0]) / (nodes[1] - nodes[0])).astype(int)
        return jnp.polyval(cubics[:, index], x - jnp.asarray(nodes)[index]) + NUGGET * jnp.eye(site_count)

    def compute_range_log_prior(log_range):
        value = jnp.exp(log_range)
        return priors.range_shape * log_range - priors.range_rate * value - priors.range_floor_km / value

    def compute_potential(point):
        log_range, artanh, log_innovation, log_noise, log_beta_range = point[:5]
        log_amplitudes, standardized, filled = jnp.split(
            point[5:], [group_count, group_count + column_count * site_count]
        )
        rho = jnp.tanh(artanh)
        noise = jnp.exp(log_noise)
        variance = jnp.exp(log_innovation) * jnp.cosh(artanh) ** 2
        whitened = (
            standardized.reshape(column_count, site_count) * jnp.repeat(jnp.exp(log_amplitudes), sampler.sizes)[:, None]
        )
        beta = jnp.linalg.cholesky(compute_correlation(log_beta_range)) @ whitened.T
        residuals = readings.at[gaps].set(filled) - jnp.einsum("skt,sk->st", design, beta)
        # Distinct eigenvalues keep the derivative of the rotation finite.
        eigenvalues, eigenvectors = jnp.linalg.eigh(
            compute_correlation(log_range) + jnp.diag(1e-9 * jnp.arange(site_count))
        )
        stationary = variance * eigenvalues

        def run_kalman_step(carry, row):
            mean, state_variance = carry
            total = state_variance + noise
            innovation = row - mean
            carry = (
                rho * (mean + state_variance / total * innovation),
                rho**2 * state_variance * noise / total + (1 - rho**2) * stationary,
            )
            return carry, (total, innovation)

        rotated = residuals.T @ eigenvectors
        _, (totals, innovations) = jax.lax.scan(run_kalman_step, (jnp.zeros(site_count), stationary), rotated)
        log_density = -(jnp.sum(jnp.log(totals) + innovations**2 / totals) + standardized @ standardized) / 2
        scaled = jnp.exp(log_amplitudes) * jnp.sqrt(2 / noise) / priors.get_amplitude_scales(group_count)
        log_density += jnp.sum(jnp.log(scaled) - scaled) + jnp.log(1 - rho**2)
        log_density += compute_range_log_prior(log_range) + compute_range_log_prior(log_beta_range)
        log_density -= priors.variance_shape * jnp.log(variance * noise) + priors.variance_scale * (
            1 / variance + 1 / noise
        )
        return -log_density

    return compute_potential
