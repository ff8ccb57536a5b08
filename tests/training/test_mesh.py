"""Meshes over stand-ins for the devices of clusters and TPU slices."""

import dataclasses
import itertools
import math

import jax
import numpy as np
import pytest

import flax_embed as fe
from flax_embed.training import hosts
from flax_embed.training.placement import MeshLayout


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    slice_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100"
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0


def gpus(nodes, per_node, process):
    """`process` maps a node and a GPU's index there to the process that owns it."""
    places = itertools.product(range(nodes), range(per_node))
    devices = [Device(i, process(node, gpu), node) for i, (node, gpu) in enumerate(places)]
    return sorted(devices, key=lambda device: device.process_index)


def tpus(kind, torus, *, slices=1, host=(2, 2, 1)):
    """Chips are numbered along the torus, so a host's are not consecutive."""
    devices, processes = [], {}
    for i, (part, z, y, x) in enumerate(np.ndindex(slices, *reversed(torus))):
        place = part, *np.floor_divide((x, y, z), host)
        process = processes.setdefault(place, len(processes))
        devices.append(Device(i, process, part, "tpu", kind, (x, y, z)))
    return devices


CLUSTERS = {
    "2 hosts of 8 GPUs": gpus(2, 8, lambda node, gpu: node),
    "3 hosts of 4 GPUs": gpus(3, 4, lambda node, gpu: node),
    "a process for each GPU": gpus(2, 8, lambda node, gpu: 8 * node + gpu),
    "ranks dealt round the hosts": gpus(2, 8, lambda node, gpu: 2 * gpu + node),
    "v5e-8": tpus("TPU v5 lite", (2, 4, 1), host=(2, 4, 1)),
    "v5e-16": tpus("TPU v5 lite", (4, 4, 1)),
    "v5e-64": tpus("TPU v5 lite", (8, 8, 1)),
    "v6e-16": tpus("TPU v6 lite", (4, 4, 1)),
    "v4-8": tpus("TPU v4", (2, 2, 1)),
    "v4-32": tpus("TPU v4", (2, 2, 4)),
    "2 slices of v5e-16": tpus("TPU v5 lite", (4, 4, 1), slices=2),
}
each_cluster = pytest.mark.parametrize("devices", CLUSTERS.values(), ids=CLUSTERS)


def every_mesh(devices):
    divisors = [n for n in range(1, len(devices) + 1) if len(devices) % n == 0]
    for fsdp, vocab in itertools.product(divisors, repeat=2):
        if len(devices) % (fsdp * vocab) == 0:
            mesh = fe.make_mesh(f"fsdp={fsdp},vocab={vocab}", devices=devices)
            assert mesh.devices.shape[1:] == (fsdp, vocab)
            yield mesh


@each_cluster
def test_every_mesh_holds_each_device_and_keeps_the_model_inside_a_slice_that_fits_it(devices):
    slice_size = sum(device.slice_index == 0 for device in devices)
    for mesh in every_mesh(devices):
        assert sorted(device.id for device in mesh.devices.flat) == list(range(len(devices)))
        for replica in mesh.devices:
            slices = {device.slice_index for device in replica.flat}
            assert len(slices) == 1 or slice_size % replica.size


@each_cluster
def test_the_processes_shares_make_up_the_batch_of_a_single_process(devices, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr("flax_embed.training.placement.NamedSharding", lambda *_: None)
    monkeypatch.setattr(jax, "make_array_from_process_local_data", lambda _, local: local)
    batch = np.arange(2 * len(devices))
    for mesh in every_mesh(devices):
        owners = np.array([device.process_index for device in mesh.devices.flat])
        whole = np.full((2, len(devices)), -1)
        for process in set(owners):
            monkeypatch.setattr(jax, "process_index", lambda process=process: process)
            # JAX hands a process's sequences to its devices in the mesh's order.
            whole[:, owners == process] = MeshLayout(mesh).place_batch(
                batch[hosts.share(len(batch))], 2
            )
        np.testing.assert_array_equal(whole, [batch[0::2], batch[1::2]])


def test_the_chips_of_one_host_form_a_ring():
    mesh = fe.make_mesh(devices=tpus("TPU v5 lite", (2, 2, 1)))
    ring = [chip.coords for chip in mesh.devices.flat]
    assert [math.dist(a, b) for a, b in itertools.pairwise([*ring, ring[0]])] == [1] * 4


def test_sizes_are_checked_against_the_devices_given():
    assert dict(fe.make_mesh(devices=jax.devices()[:2]).shape) == {"data": 2, "fsdp": 1, "vocab": 1}
    with pytest.raises(fe.InputError, match="number of devices, 2"):
        fe.make_mesh("fsdp=4", devices=jax.devices()[:2])
