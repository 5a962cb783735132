import pytest

from tests.batch import jobs


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return jobs.shared_model(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def large_job(tmp_path_factory):
    return jobs.shared_large_job(tmp_path_factory.getbasetemp())
