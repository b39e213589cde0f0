"""A trained module as a file that runs without this package."""

import io
import json
import logging
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl._utils import files
from lightning_rl._utils.files import output_path
from lightning_rl.errors import ConfigurationError, require_extra
from lightning_rl.functional import greedy_action
from lightning_rl.modules import DQN, PQN, NeuralTD
from lightning_rl.networks.inference import first_weight, run_network
from lightning_rl.networks.numpy_route import preferences
from lightning_rl.networks.recurrent import Recurrent
from lightning_rl.spaces import Leaf, Spaces
from lightning_rl.spaces.table_terms import encode_numbers

__all__ = ["export"]


def export(
    module: DQN | PQN | NeuralTD,
    path: str | Path,
    *,
    action_mask: bool = False,
    overwrite: bool = False,
) -> list[str]:
    """Write the greedy policy or the value function to a `.pt2` or an `.onnx` file.

    Its inputs are batches of the env's own observations, one for each part of a Tuple or Dict, and
    then the legal actions, if the module learnt with masks or `action_mask` asks for them. Their
    names are returned. A policy's outputs are `actions` as the env takes them, again one for each
    part, and `q_values`; a NeuralTD's is `values`. A policy with memory also takes `memory`, last,
    which is zeros at an episode's start, and gives `next_memory`. A file at `path` is replaced only
    with `overwrite`.
    """
    path = output_path(path, overwrite=overwrite)
    if path.suffix not in (".pt2", ".onnx"):
        raise ConfigurationError(f"{path} must end in .pt2 (torch.export) or in .onnx.")
    if action_mask and isinstance(module, NeuralTD):
        raise ConfigurationError("A value function takes no action_mask. Remove it.")
    if path.suffix == ".onnx":
        require_extra("onnx", "onnxscript", "Writing ONNX")
    deployed = _Deployed(module).cpu().eval().requires_grad_(False)
    if action_mask and not deployed.mask_size:
        raise ConfigurationError("Continuous actions take no action_mask. Remove it.")
    if path.suffix == ".onnx":
        deployed.float()  # ONNX Runtime has no convolution in float64.
    inputs = dict(_example(leaf, deployed.spaces.mask_key) for leaf in deployed.spaces.leaves)
    if not isinstance(module, NeuralTD) and (action_mask or module.needs_mask):
        inputs["action_mask"] = torch.ones(2, deployed.mask_size, dtype=torch.bool)
    names = [part.name for part in several.parts] if (several := deployed.spaces.dimensions) else []
    outputs = [*(names or ["actions"]), "q_values"] if deployed.is_policy else ["values"]
    if isinstance(network := deployed.network, Recurrent):
        inputs["memory"] = first_weight(network).new_zeros(2, network.size + network.num_actions)
        outputs.append("next_memory")
    batch = torch.export.Dim("batch")
    shapes = (tuple({0: batch} for _ in inputs),)
    program = torch.export.export(deployed, tuple(inputs.values()), dynamic_shapes=shapes)
    notes = {}
    if table := deployed.spaces.table:
        columns = {name: each.labels for name, each in table.columns.items() if each}
        notes["labels"] = json.dumps({"actions": table.actions.labels, "columns": columns})
    if path.suffix == ".onnx":
        content = _as_onnx(program, list(inputs), outputs, notes)
    else:
        torch.export.save(program, buffer := io.BytesIO(), extra_files=notes)
        content = buffer.getvalue()
    files.write_whole(lambda file: file.write(content), path)
    return list(inputs)


def _as_onnx(
    program: torch.export.ExportedProgram,
    inputs: list[str],
    outputs: list[str],
    notes: dict[str, str],
) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It misses torchvision.
    names: Any = {"input_names": inputs, "output_names": outputs}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        converted = torch.onnx.export(program, verbose=False, **names)
    assert converted is not None
    converted.model.metadata_props.update(notes)
    return converted.model_proto.SerializeToString()


class _Deployed(nn.Module):
    def __init__(self, module: DQN | PQN | NeuralTD) -> None:
        super().__init__()
        num_actions = getattr(module, "num_actions", None)
        self.spaces = spaces = module.spaces or Spaces.of_floats(
            module.observation_shape, num_actions
        )
        self.is_policy, self.mask_size = not isinstance(module, NeuralTD), spaces.mask_size or 0
        if isinstance(module, NeuralTD):
            self.network: nn.Module = deepcopy(
                nn.Sequential(module.features, module.averaged_network)
            )
            return
        self.network, self.sizes = deepcopy(module.network), module.sizes
        if joint := spaces.joint_actions:
            self.actions = nn.Buffer(torch.tensor(joint.table))
            self.mask_entries = nn.Buffer(torch.tensor(joint.mask_entries))
        elif factors := spaces.factors:
            self.actions = nn.Buffer(torch.tensor(factors.table))
            self.offsets = nn.Buffer(torch.tensor(factors.offsets))
            # A mask leaves out a Box's values. They read a last column, which allows all.
            self.mask_size = len(factors.maskable)
            entries = torch.full((len(factors.table),), self.mask_size)
            entries[factors.maskable] = torch.arange(self.mask_size)
            self.mask_entries = nn.Buffer(entries)

    def forward(self, *inputs: Tensor) -> Any:
        encoded, given = self._encoded(inputs), inputs[len(self.spaces.leaves) :]
        network, dtype = self.network, first_weight(self).dtype
        if isinstance(network, Recurrent):
            *masks, memory = given
            output, hidden = network(encoded, memory)
            scores = network(encoded, memory, relative=True)[0] if network.factors else output
        else:
            masks, output = [*given], run_network(network, encoded, dtype)
            if not self.is_policy:
                return output.reshape(-1)
            scores = preferences(network, encoded, dtype) if self.sizes else output
        mask = masks[0] if masks else self._observed_mask(inputs)
        if mask is not None and self.sizes:
            mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)[:, self.mask_entries]
        best = greedy_action(scores, mask, self.sizes)
        if isinstance(network, Recurrent):
            return *self._env_actions(best), output, network.memory_after(hidden, best)
        return *self._env_actions(best), output

    def _env_actions(self, best: Tensor) -> list[Tensor]:
        if (dimensions := self.spaces.dimensions) is None:
            return [best + self.spaces.action_start]
        batches = dimensions.split(self.actions[best + self.offsets if self.sizes else best])
        dtypes = (getattr(torch, part.dtype.name) for part in dimensions.parts)
        return [batch.to(dtype) for batch, dtype in zip(batches, dtypes, strict=True)]

    def _encoded(self, inputs: tuple[Tensor, ...]) -> Tensor | dict[str, Tensor]:
        """`Spaces.encode` for a batch of tensors."""
        codes = list(map(_encode, self.spaces.leaves, inputs))
        if self.spaces.tree:
            return dict(zip(self.spaces.tree.shapes, codes, strict=True))
        if self.spaces.has_parts:
            return torch.cat([code.flatten(1).float() for code in codes], 1)
        return codes[0]

    def _observed_mask(self, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if self.spaces.mask_key is None:
            return None
        pairs, joint = zip(self.spaces.leaves, inputs, strict=False), self.spaces.joint_actions
        parts = [each for leaf, each in pairs if leaf.path[0] == self.spaces.mask_key]
        mask = torch.cat([part.flatten(1) for part in parts], 1) != 0
        shape = tuple(parts[0].shape[1:]) if len(parts) == 1 else (mask.shape[1],)
        if joint and joint.is_of_single_choices(shape):
            return mask[:, self.mask_entries].all(2)
        return mask


def _example(leaf: Leaf, mask_key: str | None) -> tuple[str, Tensor]:
    """The name of a leaf's input, and a batch for it. One of 1 would be taken for a fixed size."""
    if leaf.choices:
        one = torch.tensor([choice.start for choice in leaf.choices]).reshape(leaf.env_shape)
    elif leaf.path[:1] == (mask_key,):
        one = torch.ones(leaf.env_shape, dtype=torch.bool)
    else:
        one = torch.zeros(leaf.env_shape, dtype=getattr(torch, leaf.dtype.name))
    return f"observation.{leaf.name}" if leaf.path else "observation", torch.stack([one, one])


def _encode(leaf: Leaf, batch: Tensor) -> Tensor:
    if leaf.facts:
        return encode_numbers(batch, leaf.facts)
    if leaf.channels_last:
        return batch.movedim(-1, -3)
    batch = batch if leaf.env_shape else batch[:, None]
    if not leaf.choices:
        return batch
    entries = zip(batch.flatten(1).unbind(1), leaf.choices, strict=True)
    codes = [entry[:, None] == torch.arange(choice.start, choice.stop) for entry, choice in entries]
    return torch.cat(codes, 1).float()
