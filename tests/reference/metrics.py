"""Metrics from torchmetrics, with each kind of state."""

from reference.families import CLASSES
from torchmetrics import MetricCollection
from torchmetrics.classification import (
    MulticlassAccuracy,
    MulticlassAUROC,
    MulticlassCalibrationError,
    MulticlassPrecision,
)


def collection():
    """The first two share their state, once the collection has seen that it is equal."""
    kinds = MulticlassAccuracy, MulticlassPrecision, MulticlassCalibrationError
    return MetricCollection([kind(CLASSES) for kind in kinds])


METRICS = {
    "tensors": lambda: MulticlassAccuracy(CLASSES),
    "lists": lambda: MulticlassAUROC(CLASSES),
    "collection": collection,
}
