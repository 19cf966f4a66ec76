"""Multinomial logistic regression on embeddings and sparse n-gram features."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from embedfit.utils.arrays import FloatArray, IntArray, compute_offsets, expand_segment_ids

_INVERSE_L2_PENALTY = 30  # scikit-learn's C
_LBFGS_OPTIONS = {"maxiter": 50, "maxcor": 5}
_MAX_BLOCK_CELLS = 4_000_000


class ClassifierWeights(NamedTuple):
    """Both matrices have a row for each feature and a column for each class."""

    embedding: FloatArray
    ngram: FloatArray | sparse.csr_array

    def predict_probabilities(self, embeddings: FloatArray, ngrams: sparse.csr_array) -> FloatArray:
        probabilities: FloatArray = embeddings @ self.embedding + ngrams @ self.ngram
        probabilities -= probabilities.max(axis=1, keepdims=True)
        np.exp(probabilities, out=probabilities)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        return probabilities


def split_into_blocks(length: int, width: int) -> list[slice]:
    """Return slices of `length` rows, such that a block of `width` columns has a bounded size."""
    step = max(_MAX_BLOCK_CELLS // width, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def fit_logistic_regression(
    embeddings: FloatArray, ngrams: sparse.csr_array, labels: IntArray, class_count: int, *, use_sparse: bool
) -> ClassifierWeights:
    """Minimize the L2-regularized cross-entropy, without an intercept.

    With `use_sparse`, an n-gram has weights only for the classes in whose examples it occurs. The number of n-gram
    weights is then at most that of the nonzero features, instead of n-grams times classes.
    """
    fit = _fit_sparse if use_sparse else _fit_dense
    return fit(embeddings, ngrams, labels, class_count)


def _fit_dense(
    embeddings: FloatArray, ngrams: sparse.csr_array, labels: IntArray, class_count: int
) -> ClassifierWeights:
    dimension = embeddings.shape[1]

    def unpack_weights(parameters: FloatArray) -> ClassifierWeights:
        matrix = parameters.reshape(-1, class_count)
        return ClassifierWeights(matrix[:dimension], matrix[dimension:])

    def compute_loss(parameters: FloatArray) -> tuple[float, FloatArray]:
        loss, residuals = _compute_residuals(unpack_weights(parameters), embeddings, ngrams, labels)
        return loss, np.concatenate([embeddings.T @ residuals, ngrams.T @ residuals]).ravel()

    return unpack_weights(_minimize(compute_loss, (dimension + ngrams.shape[1]) * class_count))


def _fit_sparse(
    embeddings: FloatArray, ngrams: sparse.csr_array, labels: IntArray, class_count: int
) -> ClassifierWeights:
    ngram_count = ngrams.shape[1]
    embedding_size = embeddings.shape[1] * class_count
    pairs = np.unique(
        ngrams.indices.astype(np.int64) * class_count + labels[expand_segment_ids(np.diff(ngrams.indptr))]
    )
    pair_ngrams, pair_classes = np.divmod(pairs, class_count)
    row_offsets = compute_offsets(np.bincount(pair_ngrams, minlength=ngram_count))
    example_blocks = [(rows, ngrams[rows]) for rows in split_into_blocks(len(labels), class_count)]

    def unpack_weights(parameters: FloatArray) -> ClassifierWeights:
        ngram = sparse.csr_array((parameters[embedding_size:], pair_classes, row_offsets), (ngram_count, class_count))
        return ClassifierWeights(parameters[:embedding_size].reshape(-1, class_count), ngram)

    def compute_loss(parameters: FloatArray) -> tuple[float, FloatArray]:
        weights = unpack_weights(parameters)
        total_loss = 0.0
        gradient = np.zeros(len(parameters))
        for rows, block in example_blocks:
            loss, residuals = _compute_residuals(weights, embeddings[rows], block, labels[rows])
            total_loss += loss
            gradient[:embedding_size] += (embeddings[rows].T @ residuals).ravel()
            transposed = block.T.tocsr()
            for features in split_into_blocks(ngram_count, class_count):
                selected = slice(row_offsets[features.start], row_offsets[features.stop])
                product = transposed[features] @ residuals
                gradient[embedding_size:][selected] += product[
                    pair_ngrams[selected] - features.start, pair_classes[selected]
                ]
        return total_loss, gradient

    return unpack_weights(_minimize(compute_loss, embedding_size + len(pairs)))


def _compute_residuals(
    weights: ClassifierWeights, embeddings: FloatArray, ngrams: sparse.csr_array, labels: IntArray
) -> tuple[float, FloatArray]:
    """Return the summed cross-entropy, and its gradient with respect to the logits."""
    residuals = weights.predict_probabilities(embeddings, ngrams)
    rows = np.arange(len(labels))
    loss = -np.log(residuals[rows, labels] + 1e-30).sum(dtype=float)
    residuals[rows, labels] -= 1
    return loss, residuals


def _minimize(compute_loss: Callable[[FloatArray], tuple[float, FloatArray]], parameter_count: int) -> FloatArray:
    """Add the L2 penalty to `compute_loss`, which takes float32 parameters, and run L-BFGS from zero."""
    from scipy import optimize

    def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
        loss, gradient = compute_loss(parameters.astype(np.float32))
        return loss + parameters @ parameters / (2 * _INVERSE_L2_PENALTY), gradient + parameters / _INVERSE_L2_PENALTY

    result = optimize.minimize(
        compute_objective, np.zeros(parameter_count), jac=True, method="L-BFGS-B", options=_LBFGS_OPTIONS
    )
    fitted: FloatArray = result.x.astype(np.float32)
    return fitted
