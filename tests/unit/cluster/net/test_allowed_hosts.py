"""The setting that admits further hosts to TensorFlow's servers."""

import pytest

from tensorkiln.cluster.net.addresses import allowed_hosts
from tensorkiln.errors import ArgumentError


def test_the_allowed_hosts_are_checked():
    def hosts(text):
        return allowed_hosts({"TENSORKILN_ALLOWED_HOSTS": text})

    assert hosts(" a.example, 10.1.0.0/16,fd00::1,") == ["a.example", "10.1.0.0/16", "fd00::1"]
    for wrong in ("a:2222", "10.1.0.0/99", "a b", "10.1.*"):
        with pytest.raises(ArgumentError, match="TENSORKILN_ALLOWED_HOSTS holds"):
            hosts(wrong)
