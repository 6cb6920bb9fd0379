"""`tensorkiln inspect`: shows a run, or a SavedModel's signatures."""

import argparse
from collections.abc import Iterator
from typing import Any

from tensorkiln.cli.output import readable_size, section, strict_json
from tensorkiln.model.saved_model.loader import read_signatures
from tensorkiln.runs import RunFolder
from tensorkiln.storage import find_saved_model, is_saved_model


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("inspect", help="show a run, or a SavedModel's signatures")
    parser.add_argument("path", metavar="PATH", help="a model_dir, a SavedModel or a folder of versions")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    run_folder = RunFolder(arguments.path)
    if run_folder.holds_run() and not is_saved_model(run_folder.folder):
        report, sections = {"kind": "run", **run_folder.describe()}, _run_sections
    else:
        folder = find_saved_model(run_folder.folder)
        report = {"kind": "saved_model", "path": folder.shown, "signatures": read_signatures(folder)}
        sections = _model_sections
    print(strict_json(report) if arguments.json else "\n\n".join(sections(report)))


def _run_sections(report: dict[str, Any]) -> Iterator[str]:
    facts = [(key, report[key]) for key in ("run", "step", "epoch", "workers") if report[key] is not None]
    facts.append(("lease", f"held by {report['holder']}" if report["leased"] else "free"))
    yield section(f"Run {report['path']}", facts)
    yield section("Metrics", report["metrics"].items())
    if report["evaluations"]:
        yield section("Last evaluation", report["evaluations"][-1].items())
    yield section("Checkpoints", map(_checkpoint_row, report["checkpoints"]))
    yield section("Restarts", ((r["time"], r["reason"].partition("\n")[0]) for r in report["restarts"]))
    yield section("Exports", ([path] for path in report["exports"]))


def _checkpoint_row(entry: dict[str, Any]) -> tuple[str, ...]:
    facts = ("damaged", "") if entry["damage"] else (entry["time"], readable_size(entry["size"]))
    return f"step {entry['step']}", *facts, entry["name"]


def _model_sections(report: dict[str, Any]) -> Iterator[str]:
    yield f"SavedModel {report['path']}"
    if not report["signatures"]:
        yield "It has no signatures."
    for signature in report["signatures"]:
        rows = [
            (side, name, tensor["dtype"] or "unknown", _shape(tensor))
            for side in ("input", "output")
            for name, tensor in signature[f"{side}s"].items()
        ]
        yield section(f"Signature {signature['name']} (tags: {', '.join(signature['tags'])})", rows)


def _shape(tensor: dict[str, Any]) -> str:
    shape = "unknown shape" if tensor["shape"] is None else str(tuple(tensor["shape"]))
    return shape if tensor["kind"] == "dense" else f"{shape}, {tensor['kind']}"
