"""vLLM's quant methods that leave SwiGLU values out of the config that some of its MoE kernels read."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend

from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import Target
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.vllm import compat, known_faults
from minimax_plugin.engines.vllm.swiglu import Installer

COMPRESSED = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
CHOICES = {
    "fp8_backend": Fp8MoeBackend.FLASHINFER_CUTLASS,
    "mxfp4_backend": Mxfp4MoeBackend.FLASHINFER_CUTLASS_MXFP4_BF16,
    "nvfp4_backend": NvFp4MoeBackend.FLASHINFER_CUTLASS,
    "use_cutlass_mxfp4": False,
    "activation_key": None,
    "weight_scale_name": "weight_scale",
    "moe_block_shape": None,
    "weight_block_size": None,
    "per_act_token_quant": False,
    "input_qscheme": "per_tensor",
    "weight_qscheme": "per_tensor",
    "moe": SimpleNamespace(has_bias=False),
}
"""What a method's constructor would settle on a GPU."""


def experts(method, **values):
    layer = torch.nn.Module()
    for matrix in ("w13", "w2"):
        for scale in ("weight_scale", "weight_scale_2", "input_scale"):
            setattr(layer, f"{matrix}_{scale}", torch.ones(4))
    vars(layer).update(values, quant_method=method)
    return SimpleNamespace(routed_experts=layer, moe_config=SimpleNamespace(in_dtype=torch.bfloat16))


def delivered(runner):
    config = runner.routed_experts.quant_method.get_fused_moe_quant_config(runner.routed_experts)
    return config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit


@pytest.mark.parametrize(
    ("path", "stock_clamp"),
    [
        (
            f"{COMPRESSED}_w4a4_mxfp4:CompressedTensorsW4A4Mxfp4MoEMethod",
            None if compat.VLLM.before("0.36") else 7.0,
        ),
        ("fp8:Fp8MoEMethod", 7.0),
        ("modelopt:ModelOptFp8MoEMethod", 7.0),
        ("mxfp4:Mxfp4MoEMethod", 7.0),
        ("online.nvfp4:Nvfp4OnlineMoEMethod", 7.0),
        ("quark.quark_moe:QuarkW8A8Fp8MoEMethod", 7.0),
    ],
)
def test_stock_drops_values_and_the_plugin_delivers_them(path, stock_clamp):
    kind = Target(f"vllm.model_executor.layers.quantization.{path}").get()
    method = kind.__new__(kind)
    vars(method).update(CHOICES)
    stock = experts(method, swiglu_alpha=1.702, swiglu_beta=1.0, swiglu_limit=7.0)
    assert delivered(stock) == (None, None, stock_clamp)
    method.moe_quant_config = method.get_fused_moe_quant_config(stock.routed_experts)
    method.moe_kernel = SimpleNamespace(fused_experts=type("FlashInferExperts", (), {})())
    given = {"alpha": 1.0, "beta": 0.0, "clamp": stock_clamp or torch.inf}
    assert known_faults._given(stock.routed_experts, method) == given

    model = SimpleNamespace(hf_config={"swiglu_alpha": 1.702, "swiglu_limit": 7.0})
    swiglu = Installer(
        SimpleNamespace(vllm_config=SimpleNamespace(model_config=model)), Report(compat.VLLM, Choice(), "m3")
    )
    swiglu.before_load()
    assert delivered(swiglu.build_experts(0, experts, method)) == (1.702, 1.0, 7.0)
