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
