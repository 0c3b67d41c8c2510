"""The losses of the tasks: their optima under balancing, and padding."""

import pytest
import torch

from hyperpeft.recipes import Settings
from hyperpeft.recipes.settings import TASKS
from hyperpeft.recipes.training.objectives import create_objective, pad_targets

CPU = torch.device("cpu")


def minimize_loss(objective, targets, groups):
    """The best outputs for a model that can tell only the `groups` of the rows apart."""
    outputs = torch.zeros(int(groups.max()) + 1, 2, requires_grad=True)
    optimizer = torch.optim.LBFGS([outputs], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        loss = objective.compute_loss(outputs[groups], targets)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return outputs.detach()


@pytest.mark.parametrize(("balance", "expected"), [(False, 0.1), (True, 0.5)])
@pytest.mark.parametrize("task", ["single-label", "multi-label"])
def test_balancing_removes_the_class_frequency_from_the_prediction(task, balance, expected):
    labels = (torch.arange(1000) < 100).long()
    targets = labels if task == "single-label" else torch.eye(2)[labels]
    objective = create_objective(Settings(task=task, balance=balance, label_smoothing=0), targets, 2, CPU)
    (logits,) = minimize_loss(objective, targets, torch.zeros_like(labels))
    probabilities = logits.softmax(0) if task == "single-label" else logits.sigmoid()
    assert probabilities[1].item() == pytest.approx(expected, abs=0.01)


def test_balanced_smoothing_does_not_favor_a_rare_class():
    labels = (torch.arange(1000) < 10).long()
    objective = create_objective(Settings(balance=True, label_smoothing=0.1), labels, 2, CPU)
    assert minimize_loss(objective, labels, labels).softmax(1).diagonal().min() > 0.9


def test_regression_is_standardized_and_reports_in_the_units_of_the_targets():
    targets = torch.tensor([[1000.0, 7.0], [1020.0, 7.0]])
    objective = create_objective(Settings(task="regression"), targets, 2, CPU)
    assert objective.compute_loss(torch.zeros(2, 2), targets) == 1
    assert objective.compute_metric_sums(torch.zeros(2, 2), targets).tolist() == [100, 10, 2]
    assert objective.compute_loss(torch.tensor([[-1.0, 0.0], [1.0, 0.0]]), targets) == 0


@pytest.mark.parametrize("task", TASKS)
def test_padding_has_no_loss_gradient_or_metric(task):
    targets = torch.tensor([0, 2, 2]) if task == "single-label" else torch.eye(3)[[0, 2, 2]]
    options = {} if task == "regression" else {"balance": True, "label_smoothing": 0.1}
    objective = create_objective(Settings(task=task, **options), targets, 3, CPU)
    outputs, results = torch.randn(5, 3, requires_grad=True), []
    for batch_targets in (targets, pad_targets(targets, 2)):
        batch_outputs = outputs[: len(batch_targets)]
        loss = objective.compute_loss(batch_outputs, batch_targets)
        metric_sums = objective.compute_metric_sums(batch_outputs, batch_targets)
        results.append((loss, torch.autograd.grad(loss, outputs), metric_sums))
    torch.testing.assert_close(*results)
