"""Two processes on loopback, with two devices each and different numbers of BLAS threads."""

import json
import socket
import time

import pytest

import flax_embed as fe
from flax_embed.training.metrics import read_metrics
from support import QUICK, SHRUNK_COMMAND, flags, launch

SETTINGS = QUICK | {"steps": 10, "dropout": 0.1, "micro_batches": 2, "eval_every": 10}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def start(corpus, out, **settings):
    command = ["-c", SHRUNK_COMMAND, "train", corpus, "--out", out, "--json"]
    shared = flags(settings | {"coordinator": free_address(), "processes": 2})
    return [
        launch(*command, *shared, "--process-id", i, devices=2, OPENBLAS_NUM_THREADS=str(i + 1))
        for i in range(2)
    ]


def finish(processes):
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], *zip(*outputs, strict=True)


@pytest.mark.devices
@pytest.mark.usefixtures("shrunk")
def test_two_processes_train_stop_together_and_resume_as_one_would(corpus, tmp_path):
    one = fe.train(corpus, tmp_path / "one", **SETTINGS)
    processes = start(corpus, tmp_path / "two", mesh="fsdp=2,vocab=2", **SETTINGS)
    while processes[0].poll() is None and len(read_metrics(tmp_path / "two")) < 2:
        time.sleep(0.005)
    processes[1].terminate()
    statuses, _, errors = finish(processes)
    assert statuses == [130, 130], errors
    assert ("Stopped at step" in errors[0], "Stopped" in errors[1]) == (True, False)

    statuses, outputs, errors = finish(
        start(corpus, tmp_path / "two", mesh="fsdp=2,vocab=2", **SETTINGS)
    )
    assert statuses == [0, 0], errors
    result = json.loads(outputs[0])
    assert outputs[1] == ""
    assert result["resumed_from"] >= 2
    assert result["valid_loss"] == pytest.approx(one.valid_loss, abs=1e-3)
    expected, got = ([r["loss"] for r in read_metrics(tmp_path / name)] for name in ("one", "two"))
    assert got == pytest.approx(expected, abs=1e-4)
    assert fe.train(corpus, tmp_path / "two", **SETTINGS).resumed_from == 10


DIFFERENT_STARTS = """
import sys, jax, optax, flax_embed as fe
from flax import nnx
from flax_embed.training import hosts

hosts.join(sys.argv[1], 2, int(sys.argv[2]))
start = nnx.initializers.constant(1.25 + jax.process_index())
own = lambda: nnx.Linear(4, 4, kernel_init=start, rngs=nnx.Rngs(0))
for sizes in ("data=4", "fsdp=4"):
    mesh = fe.make_mesh(sizes)
    for model in (own(), fe.born_sharded(own, mesh)):
        whole = fe.Trainer(model, optax.sgd(1), None, mesh=mesh).whole_model()
        print("sum", whole.kernel[...].sum())
"""


def test_processes_that_compute_different_weights_all_start_from_the_leader_s():
    address = free_address()
    statuses, outputs, errors = finish(
        [launch("-c", DIFFERENT_STARTS, address, i, devices=2) for i in range(2)]
    )
    assert statuses == [0, 0], errors
    assert [output.count("sum 20.0") for output in outputs] == [4, 4]


def test_the_leader_s_refusal_reaches_every_process(corpus, tmp_path):
    (tmp_path / "precious.txt").touch()
    statuses, _, errors = finish(start(corpus, tmp_path, **SETTINGS))
    assert statuses == [2, 2]
    assert all("holds other files" in error for error in errors)
