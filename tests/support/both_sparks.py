"""`from both_sparks import spark` runs a test on classic Spark and through Spark Connect."""

import pytest
import sessions


@pytest.fixture(scope="module", params=["classic", "connect"])
def spark(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spark")
    is_classic = request.param == "classic"
    with sessions.classic("local[4]") if is_classic else sessions.connect("local[4]", folder) as session:
        yield session


only_classic = pytest.mark.parametrize("spark", ["classic"], indirect=True)


def quick_on(kind):
    """For a test that takes long: the other kind of Spark is left to the full suite."""
    kinds = [
        pytest.param(each, marks=[] if each == kind else pytest.mark.slow) for each in ("classic", "connect")
    ]
    return pytest.mark.parametrize("spark", kinds, indirect=True)
