import pytest

from tests.models import tiny


@pytest.fixture
def folder(tmp_path):
    return tiny.write(tmp_path)
