"""The Markov chain of the thesis model, and its warm-up, which searches for two modes.

One step updates the gaps, the residual's parameters, the coefficients with their hyperparameters, and the mode.

The coefficient fields can have a short range and small amplitudes, or so long a range and such large amplitudes that
they act as one curve for the region. With a strong forecast both explain the readings, and no local move crosses the
region of low density between them. `ModeJump` is an exact Metropolis move that does.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy.linalg import blas, lapack
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import gammainc, gammaincinv, gammaln, log_expit

from smokecal.calibrate.gaussian_process.kernels import SiteCorrelation
from smokecal.calibrate.mcmc.chains import Posterior, Schedule, run_chains
from smokecal.calibrate.mcmc.primitives import (
    HamiltonianTuning,
    accept_proposal,
    is_adaptation_step,
    run_hamiltonian_step,
)
from smokecal.calibrate.spatial.thesis.coefficients import (
    Coefficients,
    CoefficientTarget,
    Design,
    update_regional_patterns,
)
from smokecal.calibrate.spatial.thesis.priors import Hyperpriors
from smokecal.calibrate.spatial.thesis.residuals import (
    ResidualProcess,
    compute_slice_directions,
    initialize_residual_process,
    update_residual_process,
)
from smokecal.configs.model import ThesisSettings
from smokecal.ingest.common.executors import limit_blas_threads, run_in_threads

PATH_LENGTH = 4.0  # of a Hamiltonian trajectory, in posterior standard deviations
MAX_REGIONAL_PERIOD = 8  # steps between regional updates
FREQUENCY_BAND_COUNT = 32
# A jump can cost several steps, so the warm-up adapts the steps between jumps: see `_adapt_jump_period`.
JUMP_PERIOD = 2
UNLIKELY_JUMP_PERIOD = 8
UNLIKELY_JUMP_LOG_RATIO = -5.0
MIN_JUMP_LOG_RATIO = -15.0
JUMP_BACKOFF_FACTOR = 8
MIN_MODE_SEPARATION = 5.0  # in sds of the log range; Hamiltonian steps mix between closer modes
CENTER_LOG_ODDS = 5.0  # of the mode indicator at a mode's center; a sharper boundary would hinder Hamiltonian steps
# A jump's cost is cubic in the number of coefficients refitted. The others keep their standardized values.
MIN_REFITTED_INFORMATION = 0.01  # of the data about a coefficient, relative to that of its prior
MAX_REFITTED_COEFFICIENTS = 4_500
CONJUGATE_GRADIENT_STEPS = 3
NORMAL_COUNT = 5  # the leading hyperparameters, which are nearly normal within a mode
MAX_NORMAL_MAGNITUDE = 15


@dataclass(frozen=True)
class ThesisState:
    """The state of a chain, including its tuning, which changes only during the warm-up."""

    values: np.ndarray  # (site, time) readings, with gaps filled
    coefficients: Coefficients
    residual: ResidualProcess
    slice_directions: np.ndarray
    tunings: tuple[HamiltonianTuning, ...]  # one for each mode
    step_count: int = 0
    jump_period: int = JUMP_PERIOD


@dataclass(frozen=True)
class ThesisSampler:
    """The transition kernel. It records `beta`, `lambda`, the residual's parameters and `beta_range_km`."""

    design: np.ndarray  # (site, column, time)
    sizes: np.ndarray  # (group,) number of columns, with the intercept first
    readings: np.ndarray  # (site, time), NaN for gaps
    sites: SiteCorrelation
    settings: ThesisSettings
    priors: Hyperpriors = field(default_factory=Hyperpriors)
    modes: ModePair | None = None

    @cached_property
    def gaps(self) -> np.ndarray:
        return np.isnan(self.readings)

    @cached_property
    def jump(self) -> ModeJump | None:
        return ModeJump.from_modes(self.modes, self._design, self.sizes, self.sites) if self.modes else None

    @property
    def is_spatial(self) -> bool:
        """Whether the coefficients vary in space."""
        return self.settings.coefficients == "spatial"

    def initialize_state(self, rng: np.random.Generator, *, long_range: bool = False) -> ThesisState:
        """Return random fields, in the short-range mode unless `long_range`, and a residual fitted to the readings."""
        residual, values = initialize_residual_process(rng, self.readings, self.sites, self.settings, self.priors)
        amplitudes = math.sqrt(residual.noise_variance) * rng.lognormal(-0.5, 0.7, len(self.sizes))
        range_km = 30 * math.exp(rng.uniform(-1.5, 1.5))
        if long_range and self.is_spatial:
            amplitudes = 10 * amplitudes
            range_km = max(self.sites.distances.max(), 100) * rng.uniform(0.7, 1)
        cholesky = self._compute_cholesky(range_km)
        standardized = rng.standard_normal((self.sizes.sum(), cholesky.shape[1]))
        whitened = np.repeat(amplitudes, self.sizes)[:, None] * standardized
        group_starts = np.cumsum(self.sizes) - self.sizes
        information = np.add.reduceat(self._estimate_information(residual).sum(axis=1), group_starts)
        scales = np.concatenate([np.ones(whitened.size), (information + 1 / residual.noise_variance) ** -0.5, [0.05]])
        coefficients = Coefficients(whitened, amplitudes, range_km)
        directions = compute_slice_directions(residual, self.settings)
        state = ThesisState(values, coefficients, residual, directions, (HamiltonianTuning(scales, 0.1),))
        if long_range:  # fit such large random fields at once, or the residual variance grows to absorb them
            coefficients = update_regional_patterns(rng, self.build_target(state), coefficients, cholesky)
        return replace(state, coefficients=coefficients)

    def step(self, rng: np.random.Generator, state: ThesisState) -> ThesisState:
        state = self._update_residual(rng, state)
        target = self.build_target(state)
        coefficients = state.coefficients
        mode = self.modes.draw_mode(rng, coefficients.range_km) if self.modes else 0
        if not self.is_spatial or state.step_count % self._get_regional_period(state.tunings[mode]) == 0:
            cholesky = self._compute_cholesky(coefficients.range_km)
            state = replace(state, coefficients=update_regional_patterns(rng, target, coefficients, cholesky))
        if self.is_spatial:
            state = self._update_fields(rng, state, target, mode)
        if state.step_count % state.jump_period == 0:
            state = self.attempt_jump(rng, state, mode)
        return replace(state, step_count=state.step_count + 1)

    def attempt_jump(self, rng: np.random.Generator, state: ThesisState, mode: int) -> ThesisState:
        """Return the state after a Metropolis jump from `mode` to the other mode, if there is one."""
        proposal = self.jump and self.jump.propose_state(mode, self.build_target(state), state.coefficients)
        if not proposal:
            return state
        coefficients, residual, log_ratio = proposal
        if state.step_count < self.settings.warmup:
            state = replace(state, jump_period=_adapt_jump_period(state.jump_period, log_ratio))
        if accept_proposal(rng, log_ratio):
            return replace(state, coefficients=coefficients, residual=residual)
        return state

    def record_state(self, state: ThesisState) -> dict[str, Any]:
        coefficients = state.coefficients
        residual = state.residual
        record = {
            "beta": self.compute_beta(coefficients) if self.is_spatial else coefficients.whitened,
            "lambda": coefficients.amplitudes**2 / residual.noise_variance,
            "rho": residual.rho,
            "residual_range_km": residual.range_km,
            "residual_variance": residual.variance,
            "noise_variance": residual.noise_variance,
        }
        return record | {"beta_range_km": coefficients.range_km} if self.is_spatial else record

    def compute_beta(self, coefficients: Coefficients) -> np.ndarray:
        """Return the (column, site) coefficients."""
        return coefficients.whitened @ self._compute_cholesky(coefficients.range_km).T

    def build_target(self, state: ThesisState) -> CoefficientTarget:
        information = self._estimate_information(state.residual)
        return CoefficientTarget(self._design, self.sizes, state.values, information, state.residual, self.priors)

    def _update_residual(self, rng: np.random.Generator, state: ThesisState) -> ThesisState:
        mean = self._design.compute_mean(self.compute_beta(state.coefficients))
        residuals = state.residual.fill_gaps(rng.standard_normal, state.values - mean, self.gaps)
        directions = state.slice_directions
        residual = update_residual_process(
            rng, state.residual, residuals, state.coefficients.amplitudes, directions, self.priors
        )
        if state.step_count < self.settings.warmup:
            directions = compute_slice_directions(residual, self.settings)
        values = np.where(self.gaps, mean + residuals, self.readings)
        return replace(state, values=values, residual=residual, slice_directions=directions)

    def _update_fields(
        self, rng: np.random.Generator, state: ThesisState, target: CoefficientTarget, mode: int
    ) -> ThesisState:
        tunings = list(state.tunings)
        position, gradient, acceptance = run_hamiltonian_step(
            rng,
            target,
            partial(target, approximate=True),
            target.to_position(state.coefficients),
            tunings[mode],
            PATH_LENGTH,
        )
        if state.step_count < self.settings.warmup:
            signs = target.get_canonical_signs(position)
            tunings[mode] = tunings[mode].adapt_step_size(signs * position, signs * gradient, acceptance)
            if is_adaptation_step(state.step_count + 1, self.settings.warmup):
                tunings = [tuning.adapt_scales() for tuning in tunings]
        coefficients = target.to_coefficients(position)
        if self.modes:  # the tuning depends on the mode, so the step must leave the mode's conditional invariant too
            log_ratio = self.modes.compute_log_probability(mode, coefficients.range_km)
            log_ratio -= self.modes.compute_log_probability(mode, state.coefficients.range_km)
            if not accept_proposal(rng, log_ratio):
                coefficients = state.coefficients
        return replace(state, coefficients=target.update_amplitudes(rng, coefficients), tunings=tuple(tunings))

    def _get_regional_period(self, tuning: HamiltonianTuning) -> int:
        """Return the steps between regional updates: more for many columns, and fewer if the step size is small."""
        return min(math.ceil(3.5 * self.sizes.sum() * tuning.step_size**2), MAX_REGIONAL_PERIOD)

    def _compute_cholesky(self, range_km: float) -> np.ndarray:
        """Return the (site, pattern) factor. Constant coefficients have a single pattern of ones."""
        return self.sites.compute_cholesky(range_km) if self.is_spatial else np.ones((len(self.readings), 1))

    def _estimate_information(self, residual: ResidualProcess) -> np.ndarray:
        """Return the approximate (column, site) diagonal of the likelihood's precision for the coefficients."""
        frequencies, power = self._band_power
        precision = residual.eigenvectors**2 @ residual.compute_spectral_precision(frequencies)
        return np.einsum("skf,sf->ks", power, precision)

    @cached_property
    def _design(self) -> Design:
        return Design(self.design)

    @cached_property
    def _band_power(self) -> tuple[np.ndarray, np.ndarray]:
        """The central frequencies of logarithmic bands, and the design's (site, column, band) power in them."""
        time_count = self.design.shape[2]
        edges = np.unique(np.geomspace(1, time_count + 1, FREQUENCY_BAND_COUNT).round().astype(int)) - 1
        power = np.array([np.add.reduceat(spectrum**2, edges[:-1], axis=1) for spectrum in self._design.spectrum])
        return np.pi * (edges[:-1] + edges[1:] - 1) / (2 * time_count), power


def sample_posterior(sampler: ThesisSampler, seed: int) -> Posterior:
    """Warm up with `find_modes`, and run the chains as `sampler.settings` specify."""
    settings = sampler.settings
    sampler, states = find_modes(sampler, seed)
    schedule = Schedule(settings.chains, settings.warmup - states[0].step_count, settings.draws, settings.max_draws)
    return run_chains(sampler, schedule, seed, initial_states=states)


@limit_blas_threads()
def find_modes(sampler: ThesisSampler, seed: int) -> tuple[ThesisSampler, list[ThesisState]]:
    """Warm up chains from both kinds of initial state, testing for two modes halfway and at the end.

    If there are two, the sampler returned jumps between them, and the states have half of the warm-up left to run.
    """
    rngs = np.random.default_rng([seed, 1]).spawn(sampler.settings.chains)
    half_warmup = sampler.settings.warmup // 2
    states = run_in_threads(
        *(partial(sampler.initialize_state, rng, long_range=chain % 2 == 1) for chain, rng in enumerate(rngs))
    )
    for _ in range(2 if sampler.is_spatial else 0):
        results = run_in_threads(
            *(partial(_trace_chain, sampler, half_warmup, *chain) for chain in zip(rngs, states, strict=True))
        )
        states = [state for state, _ in results]
        modes = ModePair.from_traces(np.array([trace for _, trace in results]))
        if modes is not None:
            # Each mode takes the tuning of the chain with the most extreme range on its side.
            by_range = sorted(states, key=lambda state: state.coefficients.range_km)
            tunings = by_range[0].tunings + by_range[-1].tunings
            states = [replace(state, tunings=tunings, step_count=half_warmup) for state in states]
            return replace(sampler, modes=modes), states
    return sampler, states


def _trace_chain(
    sampler: ThesisSampler, step_count: int, rng: np.random.Generator, state: ThesisState
) -> tuple[ThesisState, list[np.ndarray]]:
    """Return the state after `step_count` steps, and the hyperparameters of the second half of them."""
    trace = []
    for _ in range(step_count):
        state = sampler.step(rng, state)
        trace.append(_stack_hyperparameters(state.coefficients, state.residual))
    return state, trace[step_count // 2 :]


def _adapt_jump_period(period: int, log_ratio: float) -> int:
    """Return the steps between jumps, which grow as the log Metropolis ratio of the last jump falls."""
    if log_ratio > UNLIKELY_JUMP_LOG_RATIO:
        return JUMP_PERIOD
    return UNLIKELY_JUMP_PERIOD if log_ratio > MIN_JUMP_LOG_RATIO else JUMP_BACKOFF_FACTOR * period


def _stack_hyperparameters(coefficients: Coefficients, residual: ResidualProcess) -> np.ndarray:
    """Return the coefficients' log range, the residual's four parameters, and the amplitudes."""
    return np.concatenate([[math.log(coefficients.range_km)], residual.parameters, coefficients.amplitudes])


@dataclass(frozen=True)
class ModePair:
    """Two modes, of which mode 0 has the shorter range. A chain samples its mode as an auxiliary variable."""

    means: np.ndarray  # (mode, hyperparameter)
    sds: np.ndarray

    @classmethod
    def from_traces(cls, traces: np.ndarray) -> Self | None:
        """Estimate from (chain, step, hyperparameter) warm-up draws; None if the chains' ranges overlap.

        Each mode is that of an outermost chain, pooled with the chains whose mean range is within its sd.
        """
        range_means = traces[..., 0].mean(axis=1)
        range_sds = traces[..., 0].std(axis=1)
        outermost = (range_means.argmin(), range_means.argmax())
        groups = [traces[np.abs(range_means - range_means[chain]) <= range_sds[chain]] for chain in outermost]
        means = np.array([group.mean(axis=(0, 1)) for group in groups])
        # The lower bound keeps the map defined for a parameter that the settings fix.
        sds = np.hypot([group.std(axis=(0, 1)) for group in groups], 1e-3)
        return cls(means, sds) if means[1, 0] - means[0, 0] > MIN_MODE_SEPARATION * sds[:, 0].max() else None

    def compute_log_probability(self, mode: int, range_km: float) -> float:
        """Return the log probability of the auxiliary variable `mode`, which is logistic in the log range."""
        short, long = self.means[:, 0]
        log_odds = CENTER_LOG_ODDS * (2 * math.log(range_km) - short - long) / (long - short)
        return float(log_expit(log_odds if mode else -log_odds))

    def draw_mode(self, rng: np.random.Generator, range_km: float) -> int:
        return int(rng.random() < math.exp(self.compute_log_probability(1, range_km)))

    def map_hyperparameters(self, mode: int, values: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the values at equal quantiles in the other mode, and the log Jacobian. Amplitudes are gamma."""
        means = self.means[[mode, 1 - mode]]
        sds = self.sds[[mode, 1 - mode]]
        slopes = sds[1, :NORMAL_COUNT] / sds[0, :NORMAL_COUNT]
        normal_values = means[1, :NORMAL_COUNT] + slopes * (values - means[0])[:NORMAL_COUNT]
        shapes = (means / sds)[:, NORMAL_COUNT:] ** 2
        scales = sds[:, NORMAL_COUNT:] ** 2 / means[:, NORMAL_COUNT:]
        source = values[NORMAL_COUNT:] / scales[0]
        gamma_values = np.array([source, gammaincinv(shapes[1], gammainc(shapes[0], source))])
        with np.errstate(divide="ignore", invalid="ignore"):  # an extreme quantile rounds to 0 or 1
            log_densities = (shapes - 1) * np.log(gamma_values) - gamma_values - gammaln(shapes) - np.log(scales)
        log_jacobian = np.log(slopes).sum() + log_densities[0].sum() - log_densities[1].sum()
        return np.concatenate([normal_values, gamma_values[1] * scales[1]]), log_jacobian


@dataclass(frozen=True)
class ModeJump:
    """A Metropolis proposal that maps a state in one mode to the corresponding state in the other.

    It preserves the quantile of each hyperparameter in its mode, and of the coefficients in a Gaussian approximation
    of their conditional posterior. The map is therefore an involution, and is accepted about as often as if the
    coefficients were integrated out. An error in the approximation lowers that rate but cannot bias the chain.

    Attributes
    ----------
    information
        For each mode, the (column, site, column, site) precision of the likelihood at its mean residual parameters.
    is_refitted
        The (column, pattern) mask of the coefficients that the data constrain in either mode. A pattern is a column of
        the sites' Cholesky factor.
    """

    modes: ModePair
    information: tuple[np.ndarray, ...]
    is_refitted: np.ndarray

    @classmethod
    def from_modes(cls, modes: ModePair, design: Design, sizes: np.ndarray, sites: SiteCorrelation) -> Self:
        information = []
        relative_information = []
        for means, sds in zip(modes.means, modes.sds, strict=True):
            residual = ResidualProcess.from_parameters(means[1:NORMAL_COUNT], sites, design.values.shape[2])
            information.append(_compute_whittle_information(design.spectrum, residual))
            cholesky = sites.compute_cholesky(math.exp(means[0]))
            by_pattern = (np.einsum("kskr->ksr", information[-1]) @ cholesky * cholesky).sum(axis=1)
            amplitudes = np.repeat((means + sds)[NORMAL_COUNT:], sizes)
            relative_information.append(amplitudes[:, None] ** 2 * by_pattern)
        largest = np.maximum(*relative_information)
        ranks = np.argsort(np.argsort(-largest, axis=None)).reshape(largest.shape)
        count = np.clip(np.sum(largest > MIN_REFITTED_INFORMATION), 1, MAX_REFITTED_COEFFICIENTS)
        return cls(modes, tuple(information), ranks < count)

    def propose_state(
        self, mode: int, target: CoefficientTarget, coefficients: Coefficients
    ) -> tuple[Coefficients, ResidualProcess, float] | None:
        """Return the state in the mode other than `mode`, and its log Metropolis ratio; None if there is none."""
        hyperparameters = _stack_hyperparameters(coefficients, target.residual)
        mapped, log_jacobian = self.modes.map_hyperparameters(mode, hyperparameters)
        if not math.isfinite(log_jacobian) or np.abs(mapped[:NORMAL_COUNT]).max() > MAX_NORMAL_MAGNITUDE:
            return None
        range_km = math.exp(mapped[0])
        amplitudes = mapped[NORMAL_COUNT:]
        new_target = replace(target, residual=target.residual.replace_parameters(mapped[1:NORMAL_COUNT]))
        standardized = coefficients.whitened / coefficients.amplitudes[target.groups, None]
        current = self._fit_approximation(mode, target, coefficients.amplitudes, coefficients.range_km, standardized)
        proposed = self._fit_approximation(1 - mode, new_target, amplitudes, range_km, standardized)
        if current is None or proposed is None:
            return None
        new_standardized = proposed.from_normal_scores(current.to_normal_scores(standardized))
        new_coefficients = Coefficients(amplitudes[target.groups, None] * new_standardized, amplitudes, range_km)
        new_log_prior = self._compute_log_prior(1 - mode, new_target, new_coefficients)
        log_ratio = proposed.compute_log_density(new_standardized) + new_log_prior + log_jacobian
        log_ratio -= current.compute_log_density(standardized) + self._compute_log_prior(mode, target, coefficients)
        return new_coefficients, new_target.residual, float(log_ratio)

    def _fit_approximation(
        self, mode: int, target: CoefficientTarget, amplitudes: np.ndarray, range_km: float, standardized: np.ndarray
    ) -> _GaussianApproximation | None:
        """Return None if rounding makes the precision indefinite. The refitted values of `standardized` are unused."""
        cholesky = target.residual.sites.compute_cholesky(range_km)
        column_amplitudes = amplitudes[target.groups, None]
        precision = _project_information(self.information[mode], cholesky, column_amplitudes, self.is_refitted)
        precision[np.diag_indices_from(precision)] += 1
        factor, status = lapack.spotrf(precision.T, lower=True, overwrite_a=True, clean=False)
        if status:
            return None
        mean = np.where(self.is_refitted, 0, standardized)
        return _GaussianApproximation(target, column_amplitudes, cholesky, self.is_refitted, factor, mean).fit_mean()

    def _compute_log_prior(self, mode: int, target: CoefficientTarget, coefficients: Coefficients) -> float:
        """Return the log prior of the hyperparameters and the mode."""
        log_prior = target.residual.compute_log_prior(coefficients.amplitudes, target.priors)
        log_prior += target.priors.compute_range_log_density(math.log(coefficients.range_km))[0]
        return log_prior + self.modes.compute_log_probability(mode, coefficients.range_km)


@dataclass(frozen=True)
class _GaussianApproximation:
    """The posterior of the refitted standardized coefficients, given the others and the hyperparameters."""

    target: CoefficientTarget
    amplitudes: np.ndarray  # (column, 1)
    cholesky: np.ndarray  # (site, pattern)
    is_refitted: np.ndarray  # (column, pattern)
    precision_factor: np.ndarray  # lower triangular, in float32
    mean: np.ndarray  # (column, pattern), including the coefficients that are not refitted

    def fit_mean(self) -> Self:
        """Return the approximation with `mean` near the exact conditional mean, by preconditioned conjugate gradients.

        Unlike Newton steps, they converge even where `precision_factor` underestimates the precision severalfold.
        """
        gradient = self._evaluate_posterior(self.mean)[1][self.is_refitted]

        def apply_precision(change: np.ndarray) -> np.ndarray:
            return gradient - self._evaluate_posterior(self._add_to_mean(change))[1][self.is_refitted]

        def apply_preconditioner(values: np.ndarray) -> np.ndarray:
            return lapack.spotrs(self.precision_factor, values, lower=True)[0].astype(float)

        shape = self.precision_factor.shape
        precision = LinearOperator(shape, apply_precision, dtype=float)
        preconditioner = LinearOperator(shape, apply_preconditioner, dtype=float)
        change, _ = cg(precision, gradient, M=preconditioner, maxiter=CONJUGATE_GRADIENT_STEPS)
        return replace(self, mean=self._add_to_mean(change))

    def to_normal_scores(self, standardized: np.ndarray) -> np.ndarray:
        """Return the refitted values of (column, pattern) coefficients as a vector that is nearly standard normal."""
        return blas.strmv(self.precision_factor, (standardized - self.mean)[self.is_refitted], lower=True, trans=True)

    def from_normal_scores(self, scores: np.ndarray) -> np.ndarray:
        """Invert `to_normal_scores`."""
        return self._add_to_mean(blas.strsv(self.precision_factor, scores, lower=True, trans=True))

    def compute_log_density(self, standardized: np.ndarray) -> float:
        """Return the exact joint log density of the data and the coefficients, in the coordinates of the scores."""
        log_jacobian = -np.log(self.precision_factor.diagonal(), dtype=float).sum()
        return self._evaluate_posterior(standardized)[0] - self.target.residual.log_determinant / 2 + log_jacobian

    def _add_to_mean(self, change: np.ndarray) -> np.ndarray:
        standardized = self.mean.copy()
        standardized[self.is_refitted] += change
        return standardized

    def _evaluate_posterior(self, standardized: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the unnormalized log conditional posterior, and its gradient."""
        misfit, score = self.target.compute_misfit(self.amplitudes * standardized @ self.cholesky.T)
        gradient = self.amplitudes * score @ self.cholesky - standardized
        return -float(misfit + np.vdot(standardized, standardized)) / 2, gradient


def _compute_whittle_information(design_spectrum: np.ndarray, residual: ResidualProcess) -> np.ndarray:
    """Return Whittle's approximation of X' P X, on (column, site, column, site) in float32."""
    site_count, column_count, time_count = design_spectrum.shape
    precision = residual.compute_spectral_precision(np.pi * np.arange(time_count) / time_count)
    by_column = np.ascontiguousarray(design_spectrum.swapaxes(0, 1), np.float32)
    information = np.empty((column_count, site_count, column_count * site_count), np.float32)
    for site in range(site_count):
        weights = (residual.eigenvectors[site] * residual.eigenvectors @ precision).astype(np.float32)
        information[:, site] = by_column[:, site] @ (by_column * weights).reshape(-1, time_count).T
    return information.reshape(2 * (column_count, site_count))


def _project_information(
    information: np.ndarray, cholesky: np.ndarray, amplitudes: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Return the likelihood's precision for the standardized coefficients in the (column, pattern) `mask`."""
    site_count = len(cholesky)
    loadings = [(amplitudes[column] * cholesky[:, row]).astype(np.float32) for column, row in enumerate(mask)]
    half = np.vstack(
        [loading.T @ information[column].reshape(site_count, -1) for column, loading in enumerate(loadings)]
    )
    half = half.reshape(len(half), len(mask), site_count)
    return np.hstack([half[:, column] @ loading for column, loading in enumerate(loadings)])
