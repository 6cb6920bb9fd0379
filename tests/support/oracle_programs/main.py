"""Runs a family's cases, or those named after the folder, and writes what they saw to FOLDER/SIDE.json."""

import json
import sys
import traceback

import canned
import custom
import numpy as np
from common import ROOT
from imports import FAMILY, SIDE, tf


def plain(value):
    return value.decode() if isinstance(value, bytes) else np.asarray(value).tolist()


tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
tf.logging.set_verbosity(tf.logging.ERROR)
results = {}
for name, case in {**canned.CASES, **(custom.CASES if FAMILY == "v1" else {})}.items():
    if name in (sys.argv[4:] or [name]):
        try:
            results[name] = case()
        except Exception:
            results[name] = {"error": traceback.format_exc()}
(ROOT / f"{SIDE}.json").write_text(json.dumps(results, default=plain))
