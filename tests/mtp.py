"""A multi-token-prediction module for a tiny M3, under the published names."""

import json

import torch
from safetensors.torch import load_file, save_file

ROOT = "language_model.model"


def add_mtp(folder):
    """Its layer is a copy of the model's last. It averages the token's embedding and the hidden state."""
    config, weights = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    text, module = config["text_config"], f"{ROOT}.mtp.layers.0"
    text["num_mtp_modules"], last = 1, f"{ROOT}.layers.{text['num_hidden_layers'] - 1}."
    copied = {
        key.replace(last, f"{module}.transformer_layer."): weights[key] for key in weights if last in key
    }
    norms = {
        f"{module}.{name}.weight": weights[f"{ROOT}.norm.weight"]
        for name in ("enorm", "hnorm", "final_layernorm")
    }
    mixing = {f"{module}.eh_proj.weight": torch.eye(text["hidden_size"]).repeat(1, 2).bfloat16() / 2}
    weights = {key: value.clone() for key, value in (weights | copied | norms | mixing).items()}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
