import math

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from netsim.learning import metrics
from netsim.learning.metrics import score, score_groups


def reference(logits, labels):
    if not len(labels):
        return [math.nan] * 3
    chances, truth = logits.double().softmax(1).numpy(), labels.numpy()
    present = np.unique(truth)
    aucs = [roc_auc_score(truth == kind, chances[:, kind]) for kind in present] if len(present) > 1 else math.nan
    loss = log_loss(truth, chances, labels=range(logits.shape[1]))
    return [accuracy_score(truth, chances.argmax(1)), loss, np.mean(aucs)]


def example(classes, distinct, rows=90):
    """Logits of three models whose rows repeat `distinct` values, which makes ties."""
    generator = torch.Generator().manual_seed(classes)
    values = 2 * torch.randn(3, distinct, classes, generator=generator)
    picks, labels = (torch.randint(top, (rows,), generator=generator) for top in (distinct, classes))
    return values[:, picks], labels


@pytest.mark.parametrize("classes", [2, 3, 7])
@pytest.mark.parametrize("distinct", [1, 5, 10_000])
def test_scores_equal_scikit_learn(classes, distinct, monkeypatch):
    monkeypatch.setattr(metrics, "_CHUNK", 2 * 90 * classes)
    logits, labels = example(classes, distinct)
    sizes = [0, 50, 1, 0, 4, 35, 0]
    overall, grouped = np.array(score(logits, labels)), np.array(score_groups(logits, labels, sizes))
    for model in range(3):
        np.testing.assert_allclose(overall[:, model], reference(logits[model], labels), atol=1e-6)
        expected = list(map(reference, logits[model].split(sizes), labels.split(sizes), strict=True))
        np.testing.assert_allclose(grouped[:, model].T, expected, atol=1e-6)


def test_a_group_of_one_class_has_no_auc():
    scores = score(torch.zeros(1, 4, 2), torch.zeros(4, dtype=torch.int64))
    np.testing.assert_allclose(np.ravel(scores), [1, math.log(2), math.nan], rtol=1e-6)


def test_no_rows_give_no_scores():
    assert np.isnan(score(torch.zeros(2, 0, 3), torch.zeros(0, dtype=torch.int64))).all()


def test_confident_predictions_still_rank():
    logits = torch.tensor([[[0.0, 20], [0, 21], [0, 22], [0, 23]]])
    assert score(logits, torch.tensor([0, 1, 0, 1])).auc == [0.75]


@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_a_diverged_row_spoils_only_its_own_group(broken):
    logits = torch.eye(2).repeat(2, 2, 1)
    logits[0, 0, 0] = broken
    scores = score_groups(logits, torch.tensor([0, 1, 0, 1]), [2, 2])
    np.testing.assert_array_equal(scores.accuracy, [[0.5, 1], [1, 1]])
    np.testing.assert_array_equal(scores.auc, [[math.nan, 1], [1, 1]])


def test_inputs_are_unchanged_and_sizes_must_add_up():
    logits, labels = example(3, 50)
    logits = logits.double()
    before = logits.clone()
    score(logits, labels)
    assert torch.equal(logits, before)
    with pytest.raises(ValueError, match="89 rows in groups"):
        score_groups(logits, labels, [89])


def test_gpu_scores_equal_cpu_scores(cuda):
    logits, labels = example(7, 30)
    np.testing.assert_allclose(score(logits.to(cuda), labels.to(cuda)), score(logits, labels), atol=1e-6)
