import pytest

from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.project_directory import ProjectRecord
from support.label_studio import SHAPES_CONFIG


@pytest.fixture
def data():
    """A data directory in which project 4 is connected and has no model."""
    data = DataDirectory(read_settings())
    record = ProjectRecord(created=1000, title="", label_config=SHAPES_CONFIG, connected=True, replaced_settings={})
    data.get_project(4).write_record(record)
    return data
