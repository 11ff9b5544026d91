from boxloop_model.analysis.model_labeling import SampleTask, estimate_labeling_rates
from boxloop_model.data.boxes import Boxes
from support.images import create_boxes

FIRST = [0, 0, 10, 10]
SECOND = [20, 0, 30, 10]
GROUND_TRUTH = create_boxes([*FIRST, 1, 0], [*SECOND, 0, 1])


def test_only_selected_tasks_without_any_correction_count_as_right():
    right = create_boxes([*FIRST, 0.9, 0], [20, 0, 30, 8, 0, 0.6])
    wrong_predictions = [
        right[:1],
        create_boxes([*FIRST, 0.9, 0], [*SECOND, 0.9, 0]),
        create_boxes([*FIRST, 0.9, 0], [20, 0, 30, 7, 0, 0.9]),
        create_boxes([*FIRST, 0.9, 0], [*SECOND, 0, 0.9], [40, 0, 50, 10, 0, 0.6]),
    ]
    empty = Boxes.empty(2)
    sample = (
        [SampleTask([boxes], [GROUND_TRUTH]) for boxes in [right, *wrong_predictions]]
        + [
            SampleTask([empty], [empty]),  # it is right, but has nothing to export
            SampleTask([right[:1], empty], [GROUND_TRUTH[:1], empty]),
            SampleTask([right[:1], empty], [GROUND_TRUTH[:1], GROUND_TRUTH]),
        ]
    )
    rates = estimate_labeling_rates(sample, [0.6, 0.7, 0.95])
    assert [(each.selected.count, each.right.count) for each in rates] == [(7, 2), (5, 1), (0, 0)]
    assert (rates[1].right.fraction, rates[1].precision.fraction, rates[2].precision) == (1 / 8, 1 / 5, None)
    assert (rates[2].right.low, rates[2].right.high) == (0, round(1 - 0.025 ** (1 / 8), 4))
