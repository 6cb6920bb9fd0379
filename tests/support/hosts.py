"""A Spark standalone cluster on separate hosts, made of namespaces.

Each host has its own address, name and disk. The bridge between them lives in a namespace too, so nothing is
visible on the machine's own network. Run this file as the first process of a new PID namespace: everything
that it starts then ends with it.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

ADDRESSES = {"driver": "10.77.0.1", "one": "10.77.0.2", "two": "10.77.0.3", "three": "10.77.0.4"}
WORKERS = ("one", "two", "three")
SECOND_ADDRESSES = {host: ADDRESSES[host].replace(".77.", ".88.") for host in WORKERS}
"""On eth1, a network that the driver is not on."""
MASTER = f"spark://{ADDRESSES['driver']}:7077"
DISK = "/tmp"
QUICK_START = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
_NAMESPACES = ["--net", "--mount", "--uts"]


def why_not():
    """The reason why this machine cannot make the hosts, or None."""
    if os.geteuid():
        return "making network namespaces needs root"
    if missing := [tool for tool in ("ip", "nft", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"needs {', '.join(missing)} (Debian's iproute2, nftables and util-linux)"
    if any(Path(path).resolve().is_relative_to(DISK) for path in (sys.prefix, __file__)):
        return f"each host gets an empty {DISK}, which would hide this checkout"
    tried = subprocess.run(
        ["unshare", *_NAMESPACES, "--pid", "--fork", "true"], capture_output=True, text=True
    )
    return tried.stderr.strip() if tried.returncode else None


def command(scenario):
    """The command that runs a script on the driver's host of a new cluster."""
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    return [*unshare, sys.executable, __file__, str(scenario)]


def on(host, *arguments):
    pid = json.loads(os.environ["HOST_PIDS"])[host]
    variables = [f"SPARK_LOCAL_IP={ADDRESSES[host]}", f"TMPDIR={DISK}"]
    return ["nsenter", f"--target={pid}", *_NAMESPACES, f"--wdns={DISK}", "env", *variables, *arguments]


def processes(host, word):
    """Those of a host's processes that have `word` in their name or command line."""
    network = os.readlink(f"/proc/{json.loads(os.environ['HOST_PIDS'])[host]}/ns/net")
    found = []
    for process in psutil.process_iter():
        try:
            if os.readlink(f"/proc/{process.pid}/ns/net") == network and word in " ".join(
                [process.name(), *process.cmdline()]
            ):
                found.append(process)
        except (OSError, psutil.Error):
            continue
    return found


def cut(host, *others):
    """Drops every packet between `host` and the others, without telling either side."""
    addresses = ", ".join(ADDRESSES[other] for other in others)
    rules = f"""table ip cut {{
        chain in {{ type filter hook input priority 0; ip saddr {{ {addresses} }} drop; }}
        chain out {{ type filter hook output priority 0; ip daddr {{ {addresses} }} drop; }}
    }}\n"""
    subprocess.run(on(host, "nft", "-f", "-"), input=rules, text=True, check=True)


def firewall(host, interface, ports):
    """Drops the connections that come in, but for Spark's and those to `ports` by way of `interface`."""
    rules = f"""table ip wall {{ chain in {{
        type filter hook input priority 0
        iifname lo accept
        tcp dport 7000-7199 accept
        iifname {interface} tcp dport {ports} accept
        tcp flags & (syn | ack) == syn drop
    }}
    }}\n"""
    subprocess.run(on(host, "nft", "-f", "-"), input=rules, text=True, check=True)


def report(name, **figures):
    print("finding", json.dumps({name: figures}), flush=True)


def findings(scenario, **variables):
    """Runs a script of this folder on a new cluster, and returns what it reported."""
    arguments, environment = command(Path(__file__).with_name(scenario)), {**variables, **os.environ}
    ended = subprocess.run(arguments, stdout=subprocess.PIPE, text=True, env=environment, timeout=1400)
    print(ended.stdout)
    assert ended.returncode == 0
    lines = [
        line.removeprefix("finding ") for line in ended.stdout.splitlines() if line.startswith("finding ")
    ]
    return {name: figures for line in lines for name, figures in json.loads(line).items()}


def leftovers():
    search = ["find", DISK, "-name", "tensorkiln-node-*"]
    files = [line for host in WORKERS for line in subprocess.check_output(on(host, *search)).split()]
    return len(files) + sum(len(processes(host, "tensorkiln.cluster.")) for host in WORKERS)


def heal(host):
    subprocess.run(on(host, "nft", "flush", "ruleset"), check=True)


def _ip(line, host=None):
    arguments = ["ip", *line.split()]
    subprocess.run(on(host, *arguments) if host else arguments, check=True)


def _new_host(name):
    names = "".join(
        f"{address} {host}\\n" for host, address in {"localhost": "127.0.0.1", **ADDRESSES}.items()
    )
    script = (
        f"mount -t tmpfs disk {DISK} && hostname {name} && printf '{names}' > {DISK}/hosts && "
        f"mount --bind {DISK}/hosts /etc/hosts && echo ready && exec sleep infinity"
    )
    holder = subprocess.Popen(["unshare", *_NAMESPACES, "sh", "-c", script], stdout=subprocess.PIPE)
    assert holder.stdout.readline() == b"ready\n"
    return holder.pid


def _start_spark(host, role, *arguments):
    launcher = Path(os.environ["SPARK_HOME"], "bin", "spark-class")
    arguments = [launcher, f"org.apache.spark.deploy.{role}", "--host", ADDRESSES[host], *arguments]
    return subprocess.Popen(on(host, *arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def main(scenario):
    import pyspark

    assert os.getpid() == 1, "this must run in namespaces of its own"
    pids = {name: _new_host(name) for name in ADDRESSES}
    os.environ.update(
        HOST_PIDS=json.dumps(pids), SPARK_HOME=str(Path(pyspark.__file__).parent), SPARK_SCALA_VERSION="2.13"
    )
    os.environ["SPARK_DAEMON_JAVA_OPTS"] = f"-Dspark.worker.timeout=30 {QUICK_START}"
    os.environ["SPARK_WORKER_PORT"] = "7078"
    for card, addresses in (("eth0", ADDRESSES), ("eth1", SECOND_ADDRESSES)):
        _ip(f"link add switch-{card} up type bridge")
        for name, address in addresses.items():
            _ip(
                f"link add {name}-{card} up master switch-{card} type veth peer name {card} netns {pids[name]}"
            )
            for line in (f"address add {address}/24 dev {card}", f"link set {card} up", "link set lo up"):
                _ip(line, name)
    _start_spark("driver", "master.Master")
    for name in WORKERS:
        _start_spark(
            name, "worker.Worker", "--cores", "1", "--memory", "1g", "--work-dir", f"{DISK}/work", MASTER
        )
    driver = subprocess.Popen(on("driver", sys.executable, scenario))
    # The first process inherits every orphan, and must collect them.
    while (ended := os.wait())[0] != driver.pid:
        pass
    sys.exit(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    main(sys.argv[1])
