"""The hierarchical changepoint model of a xenograft arm, after Zhao et al. (2011).

A tumor's log₂ volume falls along one line to its nadir, and rises along another. Each effect has
an arm mean, a part for each mouse, and parts for the differences between a mouse's tumors.
"""

import enum
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float
from scipy.linalg import helmert

from difftumor.core.model import Model, Parameter, Params
from difftumor.core.noise import Censored, Normal
from difftumor.core.problem import Problem
from difftumor.errors import InputError


class Effect(NamedTuple):
    """The normal prior of an arm's mean, and the scale of the half-normal priors of its SDs."""

    mean: float
    sd: float
    sd_scale: float
    unit: str


# The first two are correlated. Levels count from the model's `baseline`.
EFFECTS = {
    "log_regression_rate": Effect(-3.0, 1.5, 0.5, "ln(halvings/day)"),  # b₁
    "log_regrowth_rate": Effect(-3.0, 1.5, 0.5, "ln(doublings/day)"),  # b₂
    "regression_time": Effect(3.2, 0.65, 0.4, "ln(days)"),  # r
    "nadir": Effect(-2.0, 3.0, 1.0, "log₂(mm³)"),  # log₂ a
    "start": Effect(0.0, 1.5, 0.7, "log₂(mm³)"),
    "log_early_rate": Effect(-3.0, 1.0, 0.5, "ln(doublings/day)"),
    "log_delay": Effect(1.8, 0.8, 0.4, "ln(days)"),
}
PAPER_EFFECTS = {
    "log_regression_rate": Effect(-3.0, 10**0.5, np.nan, "ln(halvings/day)"),
    "log_regrowth_rate": Effect(-3.0, 10**0.5, np.nan, "ln(doublings/day)"),
    "regression_time": Effect(20.0, 1000**0.5, np.nan, "days"),
    "nadir": Effect(0.0, 10.0, np.nan, "log₂(mm³)"),
}
# A tumor's fate is decided in stages. Each probability is conditional on the stage before.
STAGES = ("p_regression", "p_lasting", "p_vanishing")
STAGE_CORRELATIONS = tuple(f"{name}_mouse_correlation" for name in STAGES)
_POSITIVE = (0.0, np.inf)


class Fate(enum.IntEnum):
    """What a tumor does. One that never regrows stays at its nadir, or shrinks on."""

    GROWS = 0
    REGROWS = 1
    STAYS = 2
    VANISHES = 3


class Course(NamedTuple):
    """The lines of tumors' log₂ volumes. One that only grows has its nadir on day 0."""

    nadir: Any
    nadir_day: Any
    delay: Any
    early_rate: Any
    regression_rate: Any
    late_rate: Any
    fate: Any

    def at(self, days: Any) -> Any:
        """log₂ volume. Before day 0 it follows `early_rate`, 0 for a two-piece response."""
        return (
            self.nadir
            - self.early_rate * (self.delay - days).clip(0)
            + self.regression_rate * (self.nadir_day - days.clip(self.delay)).clip(0)
            + self.late_rate * (days - self.nadir_day).clip(0)
        )


class ChangepointModel(Model):
    """log₂ volumes in mm³ of one arm, shaped (mouse, tumor, visit). The design is their days.

    Each tumor's `Fate` is a step function of its `fate` parameter, which no gradient sees. For
    methods that follow gradients, give `problem` the `fates`, or use `paper`. The fates of one
    mouse's tumors are dependent: beta-binomial in each stage, with an estimated correlation.

    Args:
        tumors: The most that one mouse has.
        pieces: 3 lets tumors grow for a while before they regress.
        slopes_per_tumor: Whether the rates of a mouse's tumors can differ.
        paper: The published model and priors: no fates, and a nadir before day 0 for mere growth.
        baseline: The usual volume on day 0, in mm³, on which the priors of levels are centred.
        vagueness: Multiplies the prior variance of arm means, and its square root that of SDs.
    """

    mice: int = eqx.field(static=True)
    tumors: int = eqx.field(static=True, default=1)
    pieces: int = eqx.field(static=True, default=2)
    slopes_per_tumor: bool = eqx.field(static=True, default=False)
    paper: bool = eqx.field(static=True, default=False)
    baseline: Any = eqx.field(converter=np.float64, default=150.0)
    vagueness: Any = eqx.field(converter=np.float64, default=1.0)

    def __check_init__(self) -> None:
        if self.pieces not in (2, 3):
            raise InputError(f"A curve has 2 or 3 pieces, not {self.pieces}.")
        if self.paper and (self.pieces == 3 or self.slopes_per_tumor):
            raise InputError(
                "The paper's priors are for two pieces and slopes per mouse. Use the default "
                "priors for three pieces or for slopes per tumor."
            )

    @property
    def effects(self) -> list[str]:
        return list(PAPER_EFFECTS) if self.paper else list(EFFECTS)[: 5 if self.pieces == 2 else 7]

    @property
    def per_tumor(self) -> np.ndarray:
        """Which effects differ between the tumors of a mouse."""
        varies = [self.slopes_per_tumor or not name.endswith("rate") for name in self.effects]
        return np.array(varies) & (self.tumors > 1)

    @property
    def basis(self) -> np.ndarray:
        """From a mouse's mean and orthonormal contrasts (rows) to its tumors (columns)."""
        return np.vstack([np.ones(self.tumors), helmert(self.tumors)])

    @property
    def parameters(self) -> dict[str, Parameter]:
        parameters = {}
        for name, per_tumor in zip(self.effects, self.per_tumor, strict=True):
            mean, sd, sd_scale, unit = (PAPER_EFFECTS if self.paper else EFFECTS)[name]
            if name in ("nadir", "start") and not self.paper:
                mean += jnp.log2(self.baseline)
            parameters[name] = Parameter(dist.Normal(mean, sd * self.vagueness**0.5), unit)
            if self.paper:
                # With the correlation's prior below, Gamma(1, 1) makes up the paper's Wishart.
                parameters[f"{name}_sd"] = Parameter(
                    _build_sd_prior(1.0 if "rate" in name else 0.1), unit, _POSITIVE
                )
            else:
                prior = dist.HalfNormal(sd_scale * self.vagueness**0.25)
                parameters[f"{name}_sd"] = Parameter(prior, unit, _POSITIVE)
                if per_tumor:  # for two tumors, the LKJ prior of their correlation
                    parameters[f"{name}_mouse_share"] = _build_fraction(2.0)
            shape = (self.mice, self.tumors if per_tumor else 1)
            parameters[f"{name}_z"] = Parameter(dist.Normal().expand(shape))
        # (1 + correlation) / 2 ~ Beta(η, η) is the LKJ prior in two dimensions.
        eta = 0.5 if self.paper else 2.0
        parameters["rate_concordance"] = _build_fraction(eta)
        if not self.paper:
            parameters |= dict.fromkeys(STAGES, _build_fraction(1.0))
            parameters["fate"] = Parameter(dist.Uniform().expand((self.mice, self.tumors)))
            parameters |= dict.fromkeys(
                STAGE_CORRELATIONS if self.tumors > 1 else (), _build_fraction(1.0)
            )
        return parameters

    @property
    def discontinuous_in(self) -> tuple[str, ...]:
        return () if self.paper else (*STAGES, "fate", *STAGE_CORRELATIONS)

    def __call__(self, params: Params, design: ArrayLike) -> Float[Array, "mouse tumor visit"]:
        course = jax.tree.map(lambda part: part[..., None], self.course(params))
        return course.at(jnp.asarray(design))

    def problem(
        self,
        days: ArrayLike,
        volumes: ArrayLike,
        limit: ArrayLike = 0.0,
        fates: ArrayLike | None = None,
    ) -> Problem:
        """The Problem for volumes in mm³: NaN where not measured, censored where under `limit`.

        Args:
            fates: If it is known, the `Fate` of all tumors, or one per mouse and tumor.
        """
        priors = None if fates is None else self._fix_fates(fates)
        return _build_problem(self, days, volumes, limit, self.noise_prior, priors)

    @property
    def noise_prior(self) -> dist.Distribution:
        """The default prior of the residual SD, in log₂ units."""
        return _build_sd_prior(0.01) if self.paper else dist.LogNormal(np.log(0.3), 0.7)

    def _fix_fates(self, fates: Any) -> dict[str, Any]:
        shape = self.mice, self.tumors
        if self.paper:
            raise InputError("The paper's model has no fates. Leave out `fates` or `paper`.")
        if np.shape(fates) not in ((), shape) or not np.isin(fates, list(Fate)).all():
            raise InputError(f"Give one `Fate`, or an array of them shaped {shape}; not {fates}.")
        # Without correlation, these probabilities give each fate a quarter of the unit interval.
        fixed: dict[str, Any] = dict(zip(STAGES, (3 / 4, 2 / 3, 1 / 2), strict=True))
        fixed |= dict.fromkeys(STAGE_CORRELATIONS if self.tumors > 1 else (), 0.0)
        return fixed | {"fate": (np.broadcast_to(fates, shape) + 0.5) / len(Fate)}

    def course(self, params: Params) -> Course:
        """Each tumor's lines, shaped (mouse, tumor)."""
        mean, sd = (jnp.array([params[n + end] for n in self.effects]) for end in ("", "_sd"))
        share = jnp.array([params.get(f"{name}_mouse_share", 0.5) for name in self.effects])
        correlation = 2 * params["rate_concordance"] - 1
        z = [jnp.asarray(params[f"{name}_z"]) for name in self.effects]
        z = jnp.stack([jnp.pad(part, ((0, 0), (0, self.tumors - part.shape[1]))) for part in z])
        z = z.at[1, :, 0].set(correlation * z[0, :, 0] + jnp.sqrt(1 - correlation**2) * z[1, :, 0])
        parts = self.scales(sd, share, correlation)[:, None] * z
        values = mean[:, None, None] + parts @ self.basis
        if self.paper:
            return self.lines(values, jnp.full(values.shape[1:], Fate.REGROWS))
        probabilities = jnp.array([params[name] for name in STAGES])
        correlations = jnp.array([params.get(name, 0.0) for name in STAGE_CORRELATIONS])
        fates = jnp.zeros((self.tumors, self.mice), int)
        for index, quantile in enumerate(jnp.asarray(params["fate"]).T):
            is_earlier = np.arange(self.tumors)[:, None] < index
            cdf = self.compute_fate_cdf(probabilities, correlations, fates, is_earlier)
            fates = fates.at[index].set((quantile >= cdf).sum(0))
        return self.lines(values, fates.T)

    @staticmethod
    def count_stages(fates: Array, is_known: ArrayLike) -> tuple[Array, Array]:
        """Count the known tumors (tumor, mouse) that enter and pass each stage (stage, mouse)."""
        counts = ((fates >= np.arange(len(Fate))[:, None, None]) & is_known).sum(1)
        return counts[:-1], counts[1:]

    def compute_fate_cdf(
        self, probabilities: Array, correlations: Array, fates: Array, is_known: ArrayLike
    ) -> Float[Array, "stage mouse"]:
        """P(fate ≤ 0, 1, 2) of a further tumor, given the known `fates` (tumor, mouse)."""
        trials, successes = self.count_stages(fates, is_known)
        p, rho = probabilities[:, None], correlations[:, None]
        weight = rho * trials / jnp.where(trials > 0, 1 - rho + rho * trials, 1)
        return 1 - jnp.cumprod(p + weight * (successes / trials.clip(1) - p), 0)

    def scales(self, sd: Array, share: Array, correlation: Any) -> Float[Array, "effect tumor"]:
        """The SD of each effect's mouse means, and of each of its contrasts.

        Args:
            sd: That of single tumors.
            share: The part of their variance that lies in the mouse means.
        """
        if self.paper:  # its tumors are independent, and each rate's SD is given the other rate
            share = jnp.full(4, 1 / self.tumors)
            sd /= jnp.sqrt(1 - correlation**2 * (np.arange(4) < 2))
        between = sd * jnp.sqrt(jnp.where(self.per_tumor, share, 1))
        within = sd * jnp.sqrt((1 - share) * self.tumors / max(self.tumors - 1, 1)) * self.per_tumor
        return jnp.stack([between, *[within] * (self.tumors - 1)], -1)

    def lines(self, values: Array, fate: Array) -> Course:
        """The course of tumors that have these values of the `effects`."""
        falling, rising, zero = jnp.exp(values[0]), jnp.exp(values[1]), jnp.zeros(fate.shape)
        if self.paper:
            return Course(values[3], values[2], zero, zero, falling, rising, fate)
        grows = fate == Fate.GROWS
        early, delay = jnp.exp(values[5:]) if self.pieces == 3 else (zero, zero)
        return Course(
            nadir=jnp.where(grows, values[4], values[3]),
            nadir_day=jnp.where(grows, 0, delay + jnp.exp(values[2])),
            delay=jnp.where(grows, 0, delay),
            early_rate=jnp.where(grows, rising, early),
            regression_rate=falling,
            late_rate=jnp.where(fate <= Fate.REGROWS, rising, -falling * (fate == Fate.VANISHES)),
            fate=fate,
        )


class SimilarArms(Model):
    """Arms whose means are normal around common ones. Arrays have the arm as their first axis."""

    arm: ChangepointModel
    arms: int = eqx.field(static=True)

    @property
    def parameters(self) -> dict[str, Parameter]:
        arm_parameters = self.arm.parameters
        parameters = {
            name: p._replace(prior=p.prior.expand((self.arms, *p.prior.shape())))
            for name, p in arm_parameters.items()
        }
        for name in self.arm.effects:
            parameters[name] = mean = arm_parameters[name]
            prior: Any = mean.prior
            parameters[f"{name}_arm_sd"] = Parameter(dist.HalfNormal(prior.scale / 3), mean.unit)
            parameters[f"{name}_arm_z"] = Parameter(dist.Normal().expand((self.arms,)))
        return parameters

    @property
    def discontinuous_in(self) -> tuple[str, ...]:
        return self.arm.discontinuous_in

    def __call__(self, params: Params, design: ArrayLike) -> Float[Array, "arm mouse tumor visit"]:
        means = {
            name: params[name] + params[f"{name}_arm_sd"] * params[f"{name}_arm_z"]
            for name in self.arm.effects
        }
        arm_params = {name: means.get(name, params[name]) for name in self.arm.parameters}
        return jax.vmap(self.arm)(arm_params, design)

    def problem(self, days: ArrayLike, volumes: ArrayLike, limit: ArrayLike = 0.0) -> Problem:
        """As `ChangepointModel.problem`. Each arm has its own residual SD."""
        noise_prior = self.arm.noise_prior.expand((self.arms, 1, 1, 1))
        return _build_problem(self, days, volumes, limit, noise_prior, None)


def _build_problem(
    model: Model, days: Any, volumes: Any, limit: Any, noise_prior: dist.Distribution, priors: Any
) -> Problem:
    with np.errstate(divide="ignore"):
        log_volumes, log_limit = np.log2(volumes), np.log2(limit)
    observed = np.maximum(log_volumes, log_limit)
    if np.isneginf(observed).any():
        raise InputError("A volume of 0 has no logarithm. Give the `limit` that it is under.")
    # `Censored` includes its limit, but a volume equal to `limit` is a measurement.
    lower = np.where(log_volumes == log_limit, log_limit - 1e-5, log_limit)
    days = np.broadcast_to(np.asarray(days, float), observed.shape)
    return Problem(model, days, observed, Censored(Normal(noise_prior), lower=lower), priors)


def _build_fraction(concentration: float) -> Parameter:
    return Parameter(dist.Beta(concentration, concentration), possible=(0.0, 1.0))


def _build_sd_prior(shape_and_rate: float) -> dist.Distribution:
    precision = dist.Gamma(shape_and_rate, shape_and_rate)
    return dist.TransformedDistribution(precision, dist.transforms.PowerTransform(-0.5))
