"""`tensorkiln doctor`: says what is wrong with this machine or a cluster, and what to do."""

import argparse
import textwrap

from tensorkiln.cli.options import add_spark, at_least, with_flags


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("doctor", help="check this machine, or a Spark cluster")
    add_spark(parser)
    parser.add_argument(
        "-n", "--workers", type=at_least(1), metavar="N", help="nodes to try (default: 2, or Spark's slots)"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from tensorkiln.driver.doctor.examine import examine

    problems = 0
    for finding in examine(arguments.spark, arguments.workers):
        problems += finding.level == "problem"
        head = f"{finding.level:<9}{finding.topic:<12}"
        print(head + with_flags(finding.text), flush=True)
        if finding.remedy:
            print(textwrap.indent(with_flags(finding.remedy), " " * len(head)), flush=True)
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return 1 if problems else 0
