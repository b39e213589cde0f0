"""A trained module as a file that runs without this package."""

import io
import logging
import warnings
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl._utils import files
from lightning_rl.errors import ConfigurationError, require_extra
from lightning_rl.learning.targets import greedy_action
from lightning_rl.modules import DQN, PQN, NeuralTD
from lightning_rl.networks.inference import first_weight, run_network
from lightning_rl.networks.recurrent import Recurrent
from lightning_rl.spaces import Description, Spaces

__all__ = ["export"]


def export(
    module: DQN | PQN | NeuralTD, path: str | Path, *, action_mask: bool = False
) -> list[str]:
    """Write the greedy policy or the value function to a `.pt2` or an `.onnx` file.

    Its inputs are batches of the env's own observations, one for each part of a Tuple or Dict, and
    then with `action_mask` the legal actions. Their names are returned. A policy's outputs are
    `actions`, as the env takes them, and `q_values`; a NeuralTD's is `values`. A policy with memory
    also takes `memory`, last, which is zeros at an episode's start, and gives `next_memory`.
    """
    path = files.local_path(path, "The exported file")
    if path.suffix not in (".pt2", ".onnx"):
        raise ConfigurationError(f"{path} must end in .pt2 (torch.export) or in .onnx.")
    if action_mask and isinstance(module, NeuralTD):
        raise ConfigurationError("A value function takes no action_mask. Remove it.")
    if path.suffix == ".onnx":
        require_extra("onnx", "onnxscript", "Writing ONNX")
    deployed = _Deployed(module).cpu().eval().requires_grad_(False)
    # A batch of 1 would be taken for a fixed size.
    examples = _examples("observation", deployed.space)
    inputs = {name: torch.stack([one, one]) for name, one in examples}
    if not isinstance(module, NeuralTD) and action_mask:
        inputs["action_mask"] = torch.ones(2, module.num_actions, dtype=torch.bool)
    outputs = ["actions", "q_values"] if deployed.is_policy else ["values"]
    if isinstance(network := deployed.network, Recurrent):
        inputs["memory"] = first_weight(network).new_zeros(2, network.size + network.num_actions)
        outputs.append("next_memory")
    batch = torch.export.Dim("batch")
    shapes = (tuple({0: batch} for _ in inputs),)
    program = torch.export.export(deployed, tuple(inputs.values()), dynamic_shapes=shapes)
    if path.suffix == ".onnx":
        content = _as_onnx(program, list(inputs), outputs)
    else:
        torch.export.save(program, buffer := io.BytesIO())
        content = buffer.getvalue()
    files.write_whole(lambda file: file.write(content), path)
    return list(inputs)


def _as_onnx(program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str]) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It misses torchvision.
    names: Any = {"input_names": inputs, "output_names": outputs}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        converted = torch.onnx.export(program, verbose=False, **names)
    assert converted is not None
    return converted.model_proto.SerializeToString()


class _Deployed(nn.Module):
    def __init__(self, module: DQN | PQN | NeuralTD) -> None:
        super().__init__()
        self.spaces = module.spaces or Spaces.of_floats(module.observation_shape)
        self.space = self.spaces.description["observation"]
        self.is_policy = not isinstance(module, NeuralTD)
        if not isinstance(module, NeuralTD):
            self.network = deepcopy(module.network)
        else:
            self.network = deepcopy(nn.Sequential(module.features, module.averaged_network))
        if joint := self.spaces.joint_actions:
            self.actions = nn.Buffer(torch.tensor(joint.table))
            self.mask_entries = nn.Buffer(torch.tensor(joint.mask_entries))

    def forward(self, *inputs: Tensor) -> Any:
        given = iter(inputs)
        encoded: Any
        if (tree := self.spaces.tree) is None:
            encoded = _encode(self.space, given)
        else:
            leaves = {
                name: leaf.spaces.description["observation"] for name, leaf in tree.leaves.items()
            }
            encoded = {name: _encode(space, given) for name, space in leaves.items()}
        if isinstance(self.network, Recurrent):
            *masks, memory = given
            output, hidden = self.network(encoded, memory)
        else:
            masks, output = [*given], run_network(self.network, encoded, first_weight(self).dtype)
        if not self.is_policy:
            return output.reshape(-1)
        best = greedy_action(output, masks[0] if masks else self._observed_mask(inputs))
        action = (
            self.actions[best] if self.spaces.joint_actions else best + self.spaces.action_start
        )
        if isinstance(self.network, Recurrent):
            return action, output, self.network.memory_after(hidden, best)
        return action, output

    def _observed_mask(self, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if self.spaces.mask_key is None:
            return None
        names = [name.split(".")[1] for name, _ in _examples("observation", self.space)]
        named, joint = zip(names, inputs, strict=False), self.spaces.joint_actions
        parts = [each for name, each in named if name == self.spaces.mask_key]
        mask = torch.cat([part.flatten(1) for part in parts], 1) != 0
        shape = tuple(parts[0].shape[1:]) if len(parts) == 1 else (mask.shape[1],)
        if joint and joint.is_of_single_choices(shape):
            return mask[:, self.mask_entries].all(2)
        return mask


def _examples(name: str, space: Description) -> Iterator[tuple[str, Tensor]]:
    if space["type"] == "Box":
        yield name, torch.zeros(space["shape"], dtype=getattr(torch, space["stored_as"]))
    elif "parts" not in space:
        yield name, torch.tensor(space["start"]).reshape(space.get("shape", ()))
    for key, part in space.get("parts", ()):
        yield from _examples(f"{name}.{key}", part)


def _encode(space: Description, inputs: Iterator[Tensor]) -> Tensor:
    """`Spaces.encode` for a batch of tensors."""
    if "parts" in space:
        parts = [_encode(part, inputs).flatten(1).float() for _, part in space["parts"]]
        return torch.cat(parts, 1)
    batch = next(inputs)
    if space["type"] == "Discrete":
        return _one_hot(batch, space["n"], space["start"])
    if space["type"] == "MultiDiscrete":
        entries = zip(batch.flatten(1).unbind(1), space["n"], space["start"], strict=True)
        return torch.cat([_one_hot(*entry) for entry in entries], 1)
    if space.get("channels_last"):
        return batch.movedim(-1, -3)
    return batch if space["shape"] else batch[:, None]


def _one_hot(values: Tensor, size: int, start: int) -> Tensor:
    return (values[:, None] == torch.arange(start, start + size)).float()
