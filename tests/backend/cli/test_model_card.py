from typing import get_args

from boxloop.cli.model_card import BASIS_DESCRIPTIONS
from boxloop.storage.version_records import ScoreBasis


def test_every_basis_of_a_score_has_a_description():
    assert set(BASIS_DESCRIPTIONS) == set(get_args(ScoreBasis))
