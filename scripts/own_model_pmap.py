"""The model of `own_model.py`, trained on every device with `jax.pmap`.

XLA_FLAGS=--xla_force_host_platform_device_count=4 python scripts/own_model_pmap.py
"""

import jax
import optax
from flax import nnx

from own_model import STEPS, NeighbourNamer, loss_fn, make_optimizer, random_ids

State = tuple[nnx.State, optax.OptState]


def main() -> None:
    devices = jax.local_device_count()
    graphdef, params = nnx.split(NeighbourNamer(rngs=nnx.Rngs(0)))
    optimizer = make_optimizer()

    def train_step(state: State, ids: jax.Array) -> tuple[State, jax.Array]:
        params, moments = state
        local = jax.value_and_grad(lambda p: loss_fn(nnx.merge(graphdef, p), ids))(params)
        # Each device has as many targets as the others, so a mean of means is right here.
        loss, gradients = jax.lax.pmean(local, "devices")
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    step_everywhere = jax.pmap(train_step, axis_name="devices")
    state = jax.tree.map(lambda x: x[None].repeat(devices, 0), (params, optimizer.init(params)))
    for step in range(STEPS):
        state, loss = step_everywhere(state, random_ids(step, devices, max(32 // devices, 1)))
        loss.block_until_ready()  # Queued steps would starve simulated devices of threads.
    print(f"on {devices} devices, final loss {loss.mean():.4f}")


if __name__ == "__main__":
    main()
