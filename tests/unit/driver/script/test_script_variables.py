"""The variables that a script finds."""

import json

from tensorkiln.cluster.job import Job
from tensorkiln.driver.script.node import cluster_variables


def test_geminis_variables_agree_with_tf_config():
    variables = cluster_variables(Job(None, 2), 1, ["10.0.0.1:7", "[fd00::2]:8"], "gemini")
    joined = [
        f"{variables[f'GEMINI_IP_taskrole1_{n}']}:{variables[f'GEMINI_taskrole1_{n}_http_PORT']}"
        for n in (0, 1)
    ]
    assert joined == json.loads(variables["TF_CONFIG"])["cluster"]["worker"] == ["10.0.0.1:7", "[fd00::2]:8"]
    assert variables["TENSORKILN_RANK"] == "1"
