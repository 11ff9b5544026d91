import sqlite3
from dataclasses import replace

import numpy as np
import pytest

from boxloop.storage.database.checkpoints import ACQUISITION_HASH, UP_TO_DATE, UpToDateState
from boxloop_model.utils.hashing import compute_hash

FEATURES = [{"score": np.ones(1)}]


def test_a_checkpoint_comes_back_with_its_type(fake_project):
    checkpoints = fake_project.database.checkpoints
    assert [checkpoints.update(UP_TO_DATE, UpToDateState("hash", 3)) for _ in range(2)] == [True, False]
    assert checkpoints.get(UP_TO_DATE).version_number == 3
    checkpoints.clear(UP_TO_DATE)
    assert checkpoints.get(UP_TO_DATE) is None


def test_a_checkpoint_and_the_rows_that_it_describes_change_together_or_not_at_all(fake_project):
    database = fake_project.database
    database.checkpoints.update(ACQUISITION_HASH, "old")
    database.acquisition.set_features(1, 1, FEATURES, "old")
    interrupted = replace(ACQUISITION_HASH, invalidations=[*ACQUISITION_HASH.invalidations, "not a statement"])
    with pytest.raises(sqlite3.OperationalError):
        database.checkpoints.update(interrupted, "new")
    assert (database.checkpoints.get(ACQUISITION_HASH), database.acquisition.get_features(1)) == ("old", FEATURES)

    database.checkpoints.update(ACQUISITION_HASH, "new")
    database.acquisition.set_features(2, 1, FEATURES, "old")  # from a worker that has not seen the change
    assert database.acquisition.count_with_features(1) == 0
    assert database.acquisition.get_features(1) == database.acquisition.get_features(2) == []


def test_no_python_name_can_enter_a_stored_hash(fake_project):
    assert compute_hash(UpToDateState("hash", 3)) == compute_hash(["hash", 3])
    with pytest.raises(TypeError):
        compute_hash(fake_project.context.config)
