"""The values of `quant_method` that each engine has a loader for, with the aliases that it resolves."""

_COMMON = """
    auto-round awq awq_marlin compressed-tensors compressed_tensors fp8 gptq gptq_marlin humming inkling2
    modelopt modelopt_fp4 modelopt_fp8 modelopt_mixed moe_wna16 mxfp4 mxfp8 quark w4afp8
"""
_VLLM = """
    auto_awq auto_gptq deepseek_v4_fp8 experts_int8 fbgemm_fp8 fp8_per_block fp8_per_channel fp8_per_tensor
    fp_quant gpt_oss_mxfp4 inc int8_per_channel_weight_only lut_b_moe modelopt_int8 modelopt_mxfp8
    mxfp4_hadamard32 nvfp4_per_token nvfp4_weight_only online torchao
"""
_SGLANG = """
    auto-round-int8 bitsandbytes blockwise_int8 gguf minimax_m3_nvfp4 modelslim mxfp_w4a8 nvfp4_online
    petit_nvfp4 quark_int4fp8_moe quark_mxfp4 w8a8_fp8 w8a8_int8
"""
METHODS = {"vllm": {*_COMMON.split(), *_VLLM.split()}, "sglang": {*_COMMON.split(), *_SGLANG.split()}}
"""A method is listed if any supported release has it."""
