"""`GaussianMixture`: scikit-learn's estimator, on this package's EM."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import sklearn.mixture
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, validate_data

from speakerid.errors import SpeakerIdError
from speakerid.gmm.em import EM, Progress, Step, WeightedBlock, split_into_blocks
from speakerid.gmm.initialization import (
    INIT_METHODS,
    create_unit_mixture,
    estimate_feature_stds,
    initialize_mixture,
)
from speakerid.gmm.model import COVARIANCE_TYPES, DIAGONAL_TYPES, Mixture, split_into_chunks
from speakerid.gmm.sampling import get_sample_size, resample_by_weight, sample_frames
from speakerid.gmm.update import adapt
from speakerid.parallel import Workers

DEFAULT_REG_COVAR = 1e-6
MAX_DEFAULT_RIDGE_FRACTION = 1e-3  # Caps the default ridge, relative to a feature's variance.
PREDICTION_CHUNK_SIZE = 8_192
PARAMETER_BOUNDS: dict[str, Any] = {  # The type and minimum of each numeric parameter.
    **dict.fromkeys(["n_components", "n_init", "verbose_interval"], (Integral, 1)),
    **dict.fromkeys(["max_iter", "verbose"], (Integral, 0)),
    **dict.fromkeys(["tol", "param_tol", "reg_covar"], (Real, 0)),
}
# These two messages match scikit-learn's, because programs filter and catch them by their text.
NOT_CONVERGED_MESSAGE = (
    "Best performing initialization did not converge. Try different init parameters, or increase "
    "max_iter, tol, or check for degenerate data."
)
SINGULAR_MESSAGE = (
    "Fitting the mixture model failed because some components have ill-defined empirical "
    "covariance (for instance caused by singleton or collapsed samples). Try to decrease the "
    "number of components, increase reg_covar, or scale the input data."
)


class GaussianMixture(sklearn.mixture.GaussianMixture):
    """A drop-in replacement for `sklearn.mixture.GaussianMixture`.

    It uses all cores, and its memory does not grow with the number of rows, which may be
    memory-mapped. `X` has shape (n, D). `sample_weight` has shape (n,), and is the number of times
    that each row counts. Only the additions to scikit-learn's interface are listed here.

    Parameters
    ----------
    init_params
        May also be "split", which grows the mixture from one Gaussian.
    param_tol
        EM also stops when the absolute changes in weights, means and standard deviations sum to
        less than this.
    n_jobs
        The number of threads. None or -1 means one for each core. It does not affect the result.

    Attributes
    ----------
    history_
        A `Progress` for each iteration of the best initialization.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float = DEFAULT_REG_COVAR,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: ArrayLike | None = None,
        means_init: ArrayLike | None = None,
        precisions_init: ArrayLike | None = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        param_tol: float = 0.0,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(
            n_components,
            covariance_type=covariance_type,
            tol=tol,
            reg_covar=reg_covar,
            max_iter=max_iter,
            n_init=n_init,
            init_params=init_params,
            weights_init=weights_init,
            means_init=means_init,
            precisions_init=precisions_init,
            random_state=random_state,
            warm_start=warm_start,
            verbose=verbose,
            verbose_interval=verbose_interval,
        )
        self.param_tol = param_tol
        self.n_jobs = n_jobs

    @property
    def mixture_(self) -> Mixture:
        """The fitted model, including any assignments to `weights_`, `means_` and so on."""
        check_is_fitted(self, "means_")
        # The public attributes may be rounded to float32, so only those that the user assigned
        # override the float64 parameters of the fitted mixture.
        published_arrays = getattr(self, "_published_arrays", {})
        assigned_arrays = {
            name: getattr(self, f"{name}_")
            for name in ("weights", "means", "covariances", "precisions_cholesky")
            if not np.array_equal(getattr(self, f"{name}_", []), published_arrays.get(name, []))
        }
        if (factors := assigned_arrays.pop("precisions_cholesky", None)) is not None:
            precisions = self._compute_precisions(np.asarray(factors, np.float64))
            assigned_arrays["covariances"] = self._invert_precisions(precisions)
        fitted_mixture = getattr(self, "_fitted_mixture", None)
        if fitted_mixture is None:
            return Mixture(**assigned_arrays, covariance_type=self.covariance_type)
        if not assigned_arrays:
            return fitted_mixture
        return replace(fitted_mixture, **assigned_arrays, covariance_type=self.covariance_type)

    def fit(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Run EM from `n_init` initializations, or from the current model if `warm_start`."""
        self._validate_settings()
        is_warm_start = self.warm_start and hasattr(self, "converged_")
        rows = self._validate_training_rows(X, reset=not is_warm_start)
        weights = _validate_sample_weight(sample_weight, len(rows))
        row_count = len(rows) if weights is None else np.count_nonzero(weights)
        if row_count < self.n_components:
            raise SpeakerIdError(
                f"{row_count} rows are too few for n_components={self.n_components}; "
                "use more data or fewer components"
            )
        blocks: list[Any] = split_into_blocks(rows)
        if weights is not None:
            weight_blocks = split_into_blocks(weights / weights.mean())
            blocks = list(map(WeightedBlock, blocks, weight_blocks, strict=True))
            rows = resample_by_weight(rows, weights, get_sample_size(self.n_components))
        try:
            step, history = self._run_em(blocks, rows, is_warm_start)
        except SpeakerIdError as error:
            if error.code == "singular":
                raise SpeakerIdError(SINGULAR_MESSAGE, error.code) from error
            raise
        self._set_fitted_attributes(step, history, _get_result_dtype(rows))
        if self.max_iter and not self.converged_:
            warnings.warn(NOT_CONVERGED_MESSAGE, ConvergenceWarning, stacklevel=2)
        return self

    def fit_predict(
        self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        """Fit, and return the most probable component of each row, shape (n,)."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Return the log-likelihood of each row, shape (n,)."""
        return np.concatenate(self._map_chunks(_compute_log_likelihoods, X))

    def score(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the mean log-likelihood of the rows."""
        if sample_weight is not None:
            log_likelihoods = self.score_samples(X)
            weights = _validate_sample_weight(sample_weight, len(log_likelihoods))
            return float(np.average(log_likelihoods, weights=weights))
        chunk_results = self._map_chunks(
            lambda mixture, rows: (_compute_log_likelihoods(mixture, rows).mean(), len(rows)), X
        )
        chunk_means, chunk_sizes = np.array(chunk_results, np.float64).T
        return float(np.average(chunk_means, weights=chunk_sizes))

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the posterior probability of each component for each row, shape (n, K)."""
        return np.concatenate(self._map_chunks(_compute_posteriors, X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable component of each row, shape (n,)."""
        return np.concatenate(
            self._map_chunks(lambda mixture, rows: mixture.posteriors(rows).argmax(axis=1), X)
        )

    def adapt(
        self,
        X: ArrayLike,
        relevance: float = 16,
        *,
        means: bool = True,
        weights: bool = False,
        variances: bool = False,
    ) -> Self:
        """Return a new estimator that is MAP-adapted to `X`, as by `speakerid.gmm.adapt`."""
        prior, rows = self.mixture_, self._validate_rows(X)
        statistics = self._create_workers().sum(
            partial(prior.statistics, second_order=variances), split_into_blocks(rows)
        )
        mixture = adapt(
            prior,
            statistics,
            relevance=relevance,
            means=means,
            weights=weights,
            variances=variances,
        )
        adapted = clone(self)
        validate_data(adapted, X, skip_check_array=True)
        step = Step(converged=True, mixture=mixture)
        adapted._set_fitted_attributes(step, [], _get_result_dtype(rows))
        return adapted

    def __sklearn_tags__(self) -> Any:
        return replace(super().__sklearn_tags__(), array_api_support=False)

    def _validate_settings(self) -> None:
        """Raise `SpeakerIdError` if a constructor parameter has an invalid type or value."""
        for name, (number_type, minimum) in PARAMETER_BOUNDS.items():
            value = getattr(self, name)
            if not (isinstance(value, number_type) and minimum <= value < np.inf):
                expected = "an integer" if number_type is Integral else "a finite number"
                raise SpeakerIdError(f"{name} must be {expected}, {minimum} or more, not {value!r}")
        for name, choices in ("covariance_type", COVARIANCE_TYPES), ("init_params", INIT_METHODS):
            if (value := getattr(self, name)) not in choices:
                raise SpeakerIdError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if not isinstance(self.n_jobs, Integral | None):
            raise SpeakerIdError(f"n_jobs must be an integer or None, not {self.n_jobs!r}")

    def _validate_training_rows(self, X: ArrayLike, reset: bool) -> np.ndarray:
        """Return `X` as an (n, D) array. If `reset`, record its feature count and names."""
        # On a small table, `check_array` would take as long as an EM iteration.
        is_valid_array = (
            type(X) is np.ndarray and X.ndim == 2 and X.dtype.char in "fd" and X[1:].size > 0
        )
        return validate_data(
            self,
            X,
            reset=reset,
            skip_check_array=is_valid_array,
            ensure_min_samples=2,
            ensure_all_finite=False,
        )

    def _validate_rows(self, X: ArrayLike) -> np.ndarray:
        """Return `X` as an (n, D) array, checking its features against the training data."""
        # The finiteness check is skipped: NaN propagates to the log-likelihood, which is checked.
        return validate_data(self, X, reset=False, ensure_all_finite=False)

    def _validate_initial_parameters(self) -> dict[str, Any]:
        """Return the `Mixture` fields set by `weights_init`, `means_init` and `precisions_init`."""
        options = {
            name: getattr(self, name)
            for name in ("weights_init", "means_init", "precisions_init")
            if getattr(self, name) is not None
        }
        if not options:
            return {}
        shape = self.n_components, self.n_features_in_
        parameters = {name.removesuffix("_init"): values for name, values in options.items()}
        try:
            if "precisions" in parameters:
                precisions = np.asarray(parameters.pop("precisions"), float)
                parameters["covariances"] = self._invert_precisions(precisions)
            template = create_unit_mixture(np.zeros(shape), self.covariance_type)
            if (means_shape := replace(template, **parameters).means.shape) != shape:
                raise SpeakerIdError(f"means_init has shape {means_shape}; expected {shape}")
        except ValueError:
            self._raise_sklearn_error(options)
            raise
        return parameters

    def _raise_sklearn_error(self, options: dict[str, Any]) -> None:
        """Raise scikit-learn's message for invalid initial parameters, if it rejects `options`."""
        reference = sklearn.mixture.GaussianMixture(
            self.n_components,
            covariance_type=self.covariance_type,
            init_params="random",
            max_iter=0,
            **options,
        )
        try:
            reference.fit(np.zeros((self.n_components + 1, self.n_features_in_)))
        except ValueError as error:
            raise SpeakerIdError(str(error)) from None

    def _create_workers(self) -> Workers:
        """Return `n_jobs` workers. As in joblib, -1 means all cores and -2 all but one."""
        if self.n_jobs is not None and self.n_jobs < 0:
            return Workers(max(Workers().jobs + 1 + self.n_jobs, 1))
        return Workers(self.n_jobs)

    def _map_chunks(
        self, function: Callable[[Mixture, np.ndarray], Any], X: ArrayLike
    ) -> list[Any]:
        """Return ``function(mixture, chunk)`` for each chunk of `X`, computed in parallel."""
        mixture = self.mixture_
        chunks = split_into_chunks(self._validate_rows(X), PREDICTION_CHUNK_SIZE)
        return list(self._create_workers().map(partial(function, mixture), chunks))

    def _compute_ridge(self, rows: np.ndarray) -> np.ndarray | float:
        """Return `reg_covar`, with the default reduced for features of very small variance."""
        if self.reg_covar != DEFAULT_REG_COVAR:
            return self.reg_covar
        max_ridge = MAX_DEFAULT_RIDGE_FRACTION * estimate_feature_stds(rows) ** 2
        return np.where(max_ridge > 0, np.minimum(max_ridge, self.reg_covar), self.reg_covar)

    def _run_em(
        self, blocks: list[Any], rows: np.ndarray, is_warm_start: bool
    ) -> tuple[Step, list[Progress]]:
        """Initialize on `rows`, run EM on `blocks`, and return the best run's step and history."""
        ridge = self._compute_ridge(rows)
        em = EM(self._create_workers(), self.max_iter, self.tol, self.param_tol, ridge)
        initial_parameters = self._validate_initial_parameters()
        rng = check_random_state(self.random_state)
        runs = []
        for _ in range(1 if is_warm_start else self.n_init):
            if is_warm_start:
                step = Step(log_likelihood=self.lower_bound_, mixture=self.mixture_)
            else:
                step = Step(mixture=self._create_initial_mixture(rows, initial_parameters, em, rng))
            history: list[Progress] = []
            runs.append((em.run(blocks, step, partial(self._record_step, history)), history))
        return max(runs, key=lambda run: run[0].log_likelihood)

    def _create_initial_mixture(
        self, rows: np.ndarray, parameters: dict[str, Any], em: EM, rng: np.random.RandomState
    ) -> Mixture:
        """Initialize a mixture on a sample of `rows`, overriding it with the given `parameters`."""
        if parameters.keys() == {"weights", "means", "covariances"}:
            return Mixture(**parameters, covariance_type=self.covariance_type)
        sample_size = get_sample_size(self.n_components)
        sample = sample_frames(split_into_blocks(rows), sample_size, rng, em.workers)
        mixture = initialize_mixture(
            sample, self.n_components, self.covariance_type, self.init_params, em, rng
        )
        return replace(mixture, **parameters) if parameters else mixture

    def _invert_precisions(self, precisions: np.ndarray) -> np.ndarray:
        """Return the covariances that are the inverses of `precisions`."""
        if self.covariance_type not in DIAGONAL_TYPES:
            return np.linalg.inv(precisions)
        with np.errstate(divide="ignore"):  # `Mixture` rejects infinity.
            return 1 / precisions

    def _compute_precisions(self, factors: np.ndarray) -> np.ndarray:
        """Return the precisions whose Cholesky factors are `factors`."""
        return factors**2 if self.covariance_type in DIAGONAL_TYPES else factors @ factors.mT

    def _record_step(self, history: list[Progress], step: Step) -> None:
        """Append `step` to `history`. If `verbose`, print every `verbose_interval`-th step."""
        history.append(step.progress)
        is_last = step.converged or step.number == self.max_iter
        if self.verbose and (is_last or step.number % self.verbose_interval == 0):
            print(step)

    def _set_fitted_attributes(self, step: Step, history: list[Progress], dtype: type) -> None:
        """Set scikit-learn's fitted attributes from `step` and `history`, as `dtype` arrays."""
        mixture = step.mixture
        if mixture.is_diagonal:
            cholesky_factors = mixture.covariances**-0.5
        elif self.covariance_type == "tied":
            cholesky_factors = mixture.whiteners[0].T
        else:
            cholesky_factors = mixture.whiteners.mT
        arrays = {
            "weights": mixture.weights,
            "means": mixture.means,
            "covariances": mixture.covariances,
            "precisions": self._compute_precisions(cholesky_factors),
            "precisions_cholesky": cholesky_factors,
        }
        self._fitted_mixture = mixture
        self._published_arrays = {name: values.astype(dtype) for name, values in arrays.items()}
        for name, values in self._published_arrays.items():
            setattr(self, f"{name}_", values.copy())
        self.converged_ = step.converged
        self.n_iter_ = step.number
        self.history_ = history
        self.lower_bound_: float = step.log_likelihood
        self.lower_bounds_ = [progress.log_likelihood for progress in history]


def _get_result_dtype(rows: np.ndarray) -> type:
    """Return float32 if `rows` is float32, and float64 otherwise."""
    return np.float32 if rows.dtype == np.float32 else np.float64


def _compute_log_likelihoods(mixture: Mixture, rows: np.ndarray) -> np.ndarray:
    """Return the (n,) log-likelihoods of (n, D) `rows`, in their floating-point precision."""
    return mixture.log_likelihoods(rows).astype(_get_result_dtype(rows), copy=False)


def _compute_posteriors(mixture: Mixture, rows: np.ndarray) -> np.ndarray:
    """Return the (n, K) posteriors of (n, D) `rows`, in their floating-point precision."""
    return mixture.posteriors(rows).astype(_get_result_dtype(rows), copy=False)


def _validate_sample_weight(sample_weight: ArrayLike | None, row_count: int) -> np.ndarray | None:
    """Return `sample_weight` as a float64 array of shape (row_count,), or None."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(row_count, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise SpeakerIdError(f"sample_weight must have shape ({row_count},), not {weights.shape}")
    if weights.min() < 0 or not weights.any():
        raise SpeakerIdError(
            f"sample_weight ranges from {weights.min():g} to {weights.max():g}; "
            "expected non-negative weights that are not all zero"
        )
    return weights
