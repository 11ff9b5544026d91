import pytest

from boxloop_model.data.dataset import Label
from boxloop_model.detectors.open_vocabulary.prompts import create_prompts


@pytest.mark.parametrize(
    ("label", "names"),
    [
        (Label("OtherVehicle"), ["other vehicle"]),
        (Label("traffic_light"), ["traffic light"]),
        (Label("RBC"), ["rbc"]),
        (Label("RBC", ("red blood cell", "Erythrocyte")), ["red blood cell", "erythrocyte"]),
    ],
)
def test_prompts_come_from_the_predicted_values_or_the_name(label, names):
    assert create_prompts(label) == [f"a photo of a {name}" for name in names]
