"""Runs the compose network for real, and checks what its manual promises.

    python docker/smoke.py

It needs Docker, the network's ports free, and `tdml` installed beside this Python. It runs as a
project of its own, whose containers and volumes it removes at the end.
"""

import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
API, CHAIN = "http://127.0.0.1:8000", "http://127.0.0.1:8545"
TDML = [sys.executable, "-m", "tdml_client.cli"]
COMPOSE = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("TDML_")}
ENVIRONMENT |= {"COMPOSE_PROJECT_NAME": "tdml-smoke"}
ENVIRONMENT |= {"TDML_CHAIN_PORT": "8545", "TDML_API_PORT": "8000"}
STARTED = time.monotonic()


def run(*command):
    done = subprocess.run(
        command, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, timeout=1800
    )
    if done.returncode:
        sys.exit(f"FAILED with {done.returncode}: {' '.join(command)}\n{done.stdout}")
    return done.stdout


def compose(*arguments):
    return run(*COMPOSE, *arguments)


def containers(*services):
    return json.loads(run("docker", "inspect", *compose("ps", "-aq", *services).split()))


def fetch(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.load(answer)


def get(path):
    return fetch(API + path)


def items(path):
    page = get(path)
    found = page["items"]
    while page["next_cursor"]:
        page = get(f"{path}?cursor={page['next_cursor']}")
        found += page["items"]
    return found


def check(promise, holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: {promise}")
        time.sleep(2)
    print(f"ok at {time.monotonic() - STARTED:3.0f} s: {promise}", flush=True)


def all_healthy():
    states = [each["State"] for each in containers() if each["State"]["Status"] != "exited"]
    return all(state.get("Health", {}).get("Status") == "healthy" for state in states)


def addresses():
    return {node["address"]: node["role"] for node in items("/v1/nodes")}


def the_demo_job_convicts_the_cheat():
    compose("up", "--detach")
    check("the demo ends", lambda: not containers("demo")[0]["State"]["Running"], 900)
    check("with exit code 0", lambda: containers("demo")[0]["State"]["ExitCode"] == 0, 0)
    check("every service is healthy", all_healthy)
    check("as no root", lambda: compose("exec", "-T", "cheat", "id", "-u").strip() != "0", 0)
    check("the API shows the job settled", lambda: get("/v1/jobs/1")["status"] == "settled")
    job = get("/v1/jobs/1")
    cheat = json.loads(compose("exec", "-T", "cheat", "tdml-node", "account", "--json"))
    burnt = {cheat["address"]: job["terms"]["bond"]}
    check("after all its rounds", lambda: job["end_reason"] == "completed", 0)
    check("the cheat alone lost its bond", lambda: job["slashed"] == burnt, 0)
    paid = {line["address"]: int(line["paid"]) for line in items("/v1/rewards")}
    honest = {who for who, role in addresses().items() if role == "trainer"} - set(burnt)
    check("honest trainers were paid", lambda: honest and all(paid.get(x) for x in honest), 0)
    check("the cheat was not", lambda: not paid.get(cheat["address"]), 0)
    total = sum(paid.values()) + int(job["refund"])
    check("rewards and refund add up to the budget", lambda: total == int(job["budget"]), 0)


def a_third_trainer_gets_a_key_of_its_own():
    before = addresses()
    compose("up", "--detach", "--no-deps", "--scale", "trainer=3", "trainer")
    check("a third trainer registers", lambda: len(addresses()) == len(before) + 1, 300)


def down_and_up_keeps_everything():
    nodes, ledger = addresses(), items("/v1/ledger")
    compose("stop")
    codes = {each["Name"]: each["State"]["ExitCode"] for each in containers()}
    check(f"SIGTERM ends each with 0: {codes}", lambda: not any(codes.values()), 0)
    compose("down")
    compose("up", "--detach", "--scale", "trainer=3", "--scale", "demo=0")
    check("every service is healthy again", all_healthy, 600)
    check("the ledger is kept", lambda: items("/v1/ledger")[-len(ledger) :] == ledger)
    check(f"so are the {len(nodes)} keys", lambda: addresses() == nodes, 0)


def the_host_can_submit():
    run(*TDML, "submit", "--follow", "--rpc-url", CHAIN, "examples/digits_job.py")
    check("a job from the host completes", lambda: get("/v1/jobs/2")["end_reason"] == "completed")


def the_host_can_serve():
    from sklearn.datasets import load_digits

    options = "--job", "1", "--replicas", "2", "--name", "digits", "--port", "0", "--json"
    command = [*TDML, "serve", "--rpc-url", CHAIN, *options]
    with subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE) as gateway:
        try:
            said = b"".join(takewhile(lambda line: line != b"}\n", gateway.stdout))
            check("the demo's model is served", lambda: said, 0)
            service = json.loads(said + b"}")
            pixels, labels = (each[:100] for each in load_digits(return_X_y=True))
            rows = {"name": "input", "datatype": "FP32", "shape": [100, 64]}
            body = {"inputs": [rows | {"data": (pixels / 16).ravel().tolist()}]}
            (output,) = fetch(f"{service['url']}/v2/models/digits/infer", body)["outputs"]
            scores = [output["data"][10 * row : 10 * row + 10] for row in range(100)]
            right = sum(s.index(max(s)) == label for s, label in zip(scores, labels, strict=True))
            check("and reads digits", lambda: right > 85, 0)
        finally:
            gateway.terminate()
    check("SIGTERM ends it with 0", lambda: gateway.returncode == 0, 0)
    check("the service is settled", lambda: get(f"/v1/jobs/{service['job']}")["settled"], 300)


if __name__ == "__main__":
    compose("build")
    try:
        the_demo_job_convicts_the_cheat()
        a_third_trainer_gets_a_key_of_its_own()
        down_and_up_keeps_everything()
        the_host_can_submit()
        the_host_can_serve()
    except BaseException:
        print(compose("logs", "--tail", "30"), file=sys.stderr)
        raise
    finally:
        compose("down", "--volumes")
