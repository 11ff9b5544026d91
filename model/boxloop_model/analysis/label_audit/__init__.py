"""The label audit: finds likely annotation errors by comparing the ground truth with out-of-fold predictions.

Each kind of error has a module, which fits a logistic regression to the project's own annotations. It learns what
distinguishes an error from the model's usual disagreements, so neither easy nor hard data needs a setting.
"""

from collections.abc import Sequence

from boxloop_model.analysis.label_audit.class_errors import find_class_errors
from boxloop_model.analysis.label_audit.issues import LabelIssue
from boxloop_model.analysis.label_audit.loose_boxes import find_loose_boxes
from boxloop_model.analysis.label_audit.missing_boxes import find_missing_boxes
from boxloop_model.analysis.label_audit.second_opinion import SecondOpinion
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.errors import BoxloopError
from boxloop_model.interfaces import DetectorTrainer, predict_all
from boxloop_model.utils.progress import ProgressCallback, Stage, add_stage_prefix, ignore_progress

MIN_AUDIT_IMAGES = 10
"""Only distinct images with boxes count."""
MIN_IMAGES_FOR_TWO_FOLDS = 200
"""From this many images, half of them are enough for training."""
MIN_ISSUE_SCORE = 0.05


def predict_out_of_fold(
    trainer: DetectorTrainer,
    labels: Sequence[Label],
    examples: Sequence[LabeledImage],
    report_progress: ProgressCallback = ignore_progress,
) -> list[Boxes]:
    """Return out-of-fold predictions for each example, without those of its unannotated classes.

    Copies of an image stay in one fold.
    """
    image_count = len({example.image.key for example in examples if len(example.boxes)})
    if image_count < MIN_AUDIT_IMAGES:
        raise BoxloopError(
            f"An audit needs {MIN_AUDIT_IMAGES} labeled images with boxes, but found {image_count} distinct ones. "
            f"Label {MIN_AUDIT_IMAGES - image_count} more."
        )
    keys = sorted({example.image.key for example in examples})
    fold_count = 2 if len(keys) >= MIN_IMAGES_FOR_TWO_FOLDS else 3
    fold_by_key = {key: index % fold_count for index, key in enumerate(keys)}
    predictions: dict[int, Boxes] = {}
    for fold in range(fold_count):
        report_fold_progress = add_stage_prefix(report_progress, f"model {fold + 1} of {fold_count}")
        train_examples = [example for example in examples if fold_by_key[example.image.key] != fold]
        model = trainer.train_preliminary(labels, train_examples, report_fold_progress)
        test_indices = [index for index, example in enumerate(examples) if fold_by_key[example.image.key] == fold]
        test_images = [examples[index].image for index in test_indices]
        fold_predictions = predict_all(model, test_images, Stage.PREDICTING, report_fold_progress)
        predictions.update(zip(test_indices, fold_predictions, strict=True))
    return [predictions[index].drop_classes(example.unannotated_classes) for index, example in enumerate(examples)]


def find_label_issues(
    ground_truths: Sequence[Boxes], predictions: Sequence[Boxes], second_opinions: Sequence[SecondOpinion] = ()
) -> list[LabelIssue]:
    """Return the likely errors by descending score. Each sequence has one entry per example, if it is given."""
    if not any(map(len, ground_truths)):
        return []
    issues = [
        *find_missing_boxes(ground_truths, predictions, second_opinions),
        *find_loose_boxes(ground_truths, predictions, second_opinions),
        *find_class_errors(ground_truths, predictions),
    ]
    return sorted((issue for issue in issues if issue.score > MIN_ISSUE_SCORE), key=lambda issue: -issue.score)
