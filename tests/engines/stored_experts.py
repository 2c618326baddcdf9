"""A layer's experts as checkpoints store them, to load into the engines' real layers."""

import re

import torch

from minimax_plugin import formats
from minimax_plugin.engines.swiglu_guard import probe
from minimax_plugin.formats import awq, gptq, mxfp4, nvfp4
from minimax_plugin.tools.tiny import quantized

from .simulated_experts import weights

PREFIX = "model.layers.3.block_sparse_moe.experts"
MATRICES = ("w1", "w3", "w2")
"""Gate, up and down."""


def _compressed_fp4(name, group, strategy):
    scheme = {"type": "float", "num_bits": 4, "symmetric": True, "strategy": strategy, "group_size": group}
    activations = {**scheme, "dynamic": "local"} if name == "nvfp4" else None
    return {
        "quant_method": "compressed-tensors",
        "format": f"{name}-pack-quantized",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": scheme, "input_activations": activations}
        },
        "ignore": [],
    }


def _packed(stored):
    """ModelOpt's names and scales, as compressed-tensors writes them."""
    names = {"weight": "weight_packed", "weight_scale_inv": "weight_scale"}
    inverted = {"weight_scale_2": "weight_global_scale", "input_scale": "input_global_scale"}
    return {
        inverted.get(name) or names.get(name, name): (1 / each).reshape(1) if name in inverted else each
        for name, each in stored.items()
    }


OTHER_FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, awq.quantize),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
        gptq.quantize,
    ),
    "mxfp4": (_compressed_fp4("mxfp4", 32, "group"), lambda weight: _packed(mxfp4.quantize(weight))),
}
"""Those that `tiny` does not write."""


class Stored:
    """`tensors[expert, matrix]` has what the checkpoint holds for one matrix, by name."""

    def __init__(self, name, count=8, hidden=256, width=256, up_ratio=1):
        """With an `up_ratio`, up is that much larger than gate, and has an NVFP4 global scale of its own."""
        plain = {
            (expert, matrix): weight.bfloat16().contiguous()
            for expert in range(count)
            for matrix, weight in zip(
                MATRICES, weights(hidden, width, (1, up_ratio), seed=expert), strict=False
            )
        }
        if name == "bf16":
            self.config, self.tensors = None, {key: {"weight": each} for key, each in plain.items()}
        elif name in OTHER_FORMATS:
            self.config, quantize = OTHER_FORMATS[name]
            self.tensors = {key: quantize(each) for key, each in plain.items()}
        else:
            named = {f"{PREFIX}.{expert}.{matrix}.weight": each for (expert, matrix), each in plain.items()}
            config, stored = quantized.quantize(name.removeprefix("packed "), {"num_hidden_layers": 0}, named)
            self.config, self.tensors = config["quantization_config"], {key: {} for key in plain}
            for key, tensor in stored.items():
                expert, matrix, tensor_name = key.split(".")[-3:]
                self.tensors[int(expert), matrix][tensor_name] = tensor
        for key in plain if up_ratio != 1 else ():
            self.tensors[key] |= nvfp4.quantize(plain[key])
        if name == "packed nvfp4":
            self.config = _compressed_fp4("nvfp4", 16, "tensor_group")
            self.tensors = {key: _packed(each) for key, each in self.tensors.items()}
        self.count, self.hidden, self.width = count, hidden, width

    def expert(self, number):
        return probe.Expert(*(formats.dequantize(self.tensors[number, matrix]) for matrix in MATRICES))

    def load(self, layer):
        """Through the engine's own loader, which both engines call alike."""
        parameters = dict(layer.named_parameters())
        for (expert, matrix), tensors in self.tensors.items():
            for name, tensor in tensors.items():
                full_name = f"{'w2' if matrix == 'w2' else 'w13'}_{name}"
                parameter = parameters.get(full_name, parameters.get(re.sub("_(inv|packed)$", "", full_name)))
                parameter.weight_loader(parameter, tensor, f"experts.{full_name}", matrix, expert)

    def compute(self, tokens, topk_weights, topk_ids, act):
        """Stands in for a CUDA kernel. It reads the checkpoint, not the engine's weights."""
        output = torch.zeros_like(tokens, dtype=torch.float32)
        for number in topk_ids[(topk_ids >= 0) & (topk_weights != 0)].unique().tolist():
            gate, up, down = (each.to(tokens.device) for each in self.expert(number)[:3])
            weight = (topk_weights * (topk_ids == number)).sum(1, keepdim=True)
            output += weight * act(tokens.float() @ gate.T, tokens.float() @ up.T) @ down.T
        return output.to(tokens.dtype)
