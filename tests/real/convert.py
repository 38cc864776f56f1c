# /// script
# requires-python = ">=3.11"
# dependencies = ["gguf==0.19.0", "huggingface-hub==2.8.0"]
# ///
"""``uv run convert.py MODEL FILE`` downloads a small Llama model and writes it as GGUF.

llama.cpp's own converter is not in conda-forge's package, and needs PyTorch.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download


def tensors(file):
    """Each tensor of a safetensors file in bfloat16, which is the upper half of a float32."""
    data = file.read_bytes()
    size = int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8 : 8 + size]).items():
        if name != "__metadata__":
            assert entry["dtype"] == "BF16", entry
            start, end = (8 + size + offset for offset in entry["data_offsets"])
            yield name, (np.frombuffer(data[start:end], "<u2").astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def interleaved(weights, heads):
    """llama.cpp rotates neighbouring pairs, where Transformers rotates the two halves of a head."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def convert(folder, target):
    shape = json.loads((folder / "config.json").read_text())
    layers, heads, kv_heads = (shape[f"num_{name}"] for name in ("hidden_layers", "attention_heads", "key_value_heads"))
    out = gguf.GGUFWriter(target, "llama")
    out.add_context_length(shape["max_position_embeddings"])
    out.add_embedding_length(shape["hidden_size"])
    out.add_feed_forward_length(shape["intermediate_size"])
    out.add_block_count(layers)
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_rope_freq_base(shape["rope_theta"])
    out.add_layer_norm_rms_eps(shape["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(vocabulary, key=vocabulary.get))
    out.add_token_types([gguf.TokenType["CONTROL" if n in special else "NORMAL"] for n in range(len(vocabulary))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(out)

    names, small = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), gguf.GGMLQuantizationType.Q8_0
    for name, weights in tensors(folder / "model.safetensors"):
        if rotated := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            weights = interleaved(weights, rotated)
        name = names.get_name(name, try_suffixes=[".weight"])
        if weights.ndim == 1:
            out.add_tensor(name, weights)
        else:
            out.add_tensor(name, gguf.quantize(weights, small), raw_dtype=small)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    model, target = sys.argv[1:]
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    convert(Path(snapshot_download(model, allow_patterns=files)), f"{target}.part")
    Path(f"{target}.part").replace(target)
