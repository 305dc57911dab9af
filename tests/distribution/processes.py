"""Running Python as one process, or as the workers of a cluster on loopback."""

import contextlib
import gc
import json
import multiprocessing
import os
import runpy
import socket
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 400

# Importing takes longer than most of the programs do. It sets up no device, so each fork still can.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["keras_attention"])


def _cluster(count):
    """Each worker's environment."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in held]}
    configs = ({"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(count))
    return [{"TF_CONFIG": json.dumps(x), "no_grpc_proxy": "127.0.0.1"} for x in configs]


def _run(arguments, log, environment, cwd):
    """In a fork of a process that has only imported the package: `python *arguments > log`."""
    os.environ.update(environment)
    os.chdir(cwd)
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)  # As in conftest.py.
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    sys.path.insert(0, str(cwd))
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")


def launch(arguments, folder, worker_count=1, expected_code=0, cwd=ROOT):
    """Run until all have ended or one fails, as a scheduler would, and give what each printed."""
    environments = _cluster(worker_count) if worker_count > 1 else [{}]
    logs = [folder / f"log-{index}.txt" for index in range(worker_count)]
    processes = []
    try:
        for log, environment in zip(logs, environments, strict=True):
            job = list(map(str, arguments)), log, environment, cwd
            processes.append(FORKS.Process(target=_run, args=job))
            processes[-1].start()
        deadline = time.monotonic() + TIME_LIMIT
        while time.monotonic() < deadline:
            codes = [process.exitcode for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.join()
    outputs = [log.read_text() for log in logs]
    ended_well = expected_code in codes if expected_code else codes == [0] * worker_count
    assert ended_well, "\n".join([f"Exit codes {codes}", *(text[-5000:] for text in outputs)])
    return outputs
