import pytest

from support.fake_project import open_fake_project


@pytest.fixture
def fake_project():
    with open_fake_project() as project:
        yield project
