"""The logistic regression and the folds of the linear probe."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from minibert.tasks.classification import linear_probe
from tests.support.helpers import assert_close


def test_fit_head_matches_sklearn_logistic_regression():
    targets = torch.arange(90) % 3
    features = 5 * (torch.randn(90, 8) + torch.eye(8)[targets]) + 2
    centered = features - features.mean(0)
    normalized = centered / centered.square().sum(1).mean().sqrt()
    expected = LogisticRegression(C=10, tol=1e-8).fit(normalized, targets).predict_proba(normalized)
    weight, bias = linear_probe.fit_head(features, targets, linear_probe.create_zero_head(3, 8))
    assert_close((features @ weight.T + bias).softmax(1), expected, 2e-3)


def test_assign_folds_groups_duplicates_and_balances_sizes():
    folds = linear_probe.assign_folds(["same", *map(str, range(88)), "Same"], np.arange(90) % 3, 0)
    assert folds[0] == folds[-1]
    assert np.bincount(folds).min() >= 17
