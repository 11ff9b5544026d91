"""Logistic regression on a few features.

SciPy and scikit-learn are imported on first use, since the server imports this package and never runs an audit.
"""

import numpy as np

from boxloop_model.data.boxes import Array

INTERCEPT_FEATURE = 5.0
"""The value of a constant feature. It is large so that the intercept needs a small weight, with a small penalty."""
MAX_LOGIT = 30


def fit_and_predict_odds(features: Array, targets: Array, l2_penalty: float, train_mask: Array | None = None) -> Array:
    """Fit to the rows of `train_mask`, by default all, and return the odds of a positive for every row.

    `features` has the shape (rows, features). The boolean `targets`, the mask and the result have the shape (rows,).
    """
    from sklearn.linear_model import LogisticRegression  # type: ignore[import-untyped]

    inputs = np.column_stack([features, np.full(len(features), INTERCEPT_FEATURE)])
    train_rows = slice(None) if train_mask is None else train_mask
    # scikit-learn requires both classes. Two all-zero rows supply them, and have no effect on the weights.
    train_inputs = np.vstack([inputs[train_rows], np.zeros((2, inputs.shape[1]))])
    train_targets = np.append(targets[train_rows], [False, True])
    classifier = LogisticRegression(alpha=l2_penalty, fit_intercept=False, solver="newton-cholesky", tol=1e-8)
    logits = classifier.fit(train_inputs, train_targets).decision_function(inputs)
    return np.exp(logits.clip(-MAX_LOGIT, MAX_LOGIT))


def expand_quadratic_features(features: Array) -> Array:
    """Return the standardized columns of `features` (rows, features), followed by their pairwise products."""
    standardized = ((features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)).clip(-3, 3)
    first, second = np.triu_indices(features.shape[1])
    return np.column_stack([standardized, standardized[:, first] * standardized[:, second] / 2])


def compute_clipped_logits(probabilities: Array) -> Array:
    from scipy.special import logit

    return logit(probabilities.clip(0.001, 0.999))
