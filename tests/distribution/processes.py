"""Running Python as one process, or as the workers of a cluster on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 400


def _cluster(count):
    """Each worker's environment."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in held]}
    configs = ({"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(count))
    return [{"TF_CONFIG": json.dumps(x), "no_grpc_proxy": "127.0.0.1"} for x in configs]


def launch(arguments, folder, worker_count=1, expected_code=0, cwd=ROOT):
    """Run until all have ended or one fails, as a scheduler would, and give what each printed."""
    environments = _cluster(worker_count) if worker_count > 1 else [{}]
    logs = [folder / f"log-{index}.txt" for index in range(worker_count)]
    command, processes = [sys.executable, *map(str, arguments)], []
    try:
        for log, environment in zip(logs, environments, strict=True):
            with log.open("w") as file:
                options = {"cwd": cwd, "env": os.environ | environment}
                processes.append(subprocess.Popen(command, stdout=file, stderr=file, **options))
        deadline = time.monotonic() + TIME_LIMIT
        while time.monotonic() < deadline:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    outputs = [log.read_text() for log in logs]
    ended_well = expected_code in codes if expected_code else codes == [0] * worker_count
    assert ended_well, "\n".join([f"Exit codes {codes}", *(text[-5000:] for text in outputs)])
    return outputs
