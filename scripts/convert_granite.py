"""Convert ibm-granite/granite-4.0-350m from safetensors to a GGUF file with Q8_0 weights.

Usage: convert_granite.py MODEL_DIRECTORY OUTPUT_FILE

The checkpoint declares a hybrid architecture, but it has only attention layers and no experts,
so it is written as llama.cpp's dense `granite` architecture.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

QUANTIZATION = gguf.GGMLQuantizationType.Q8_0
HEADER_LENGTH_BYTES = 8


class Checkpoint:
    """A memory-mapped safetensors file of bfloat16 tensors."""

    def __init__(self, path: Path) -> None:
        content = np.memmap(path, mode="r")
        header_length = int.from_bytes(content[:HEADER_LENGTH_BYTES].tobytes(), "little")
        data_offset = HEADER_LENGTH_BYTES + header_length
        self._header = json.loads(content[HEADER_LENGTH_BYTES:data_offset].tobytes())
        self._data = content[data_offset:]

    def read_weight(self, module_name: str) -> np.ndarray:
        """Return the weight of `module_name` as float32, whose upper 16 bits are a bfloat16."""
        entry = self._header[f"model.{module_name}.weight"]
        if entry["dtype"] != "BF16":
            raise ValueError(f"{module_name} has dtype {entry['dtype']}, expected BF16")
        bits = self._data[slice(*entry["data_offsets"])].view("<u2").astype(np.uint32)
        return np.asarray(bits << 16).view(np.float32).reshape(entry["shape"])


def interleave_rotary_rows(weight: np.ndarray, head_size: int) -> np.ndarray:
    """Reorder each head's rows: transformers rotates (i, i + head_size / 2), ggml (2i, 2i + 1)."""
    row_order = np.arange(len(weight)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return weight[row_order.ravel()]


def iterate_tensors(checkpoint: Checkpoint, config: dict) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the GGUF name and float32 value of each tensor. The output embedding is tied."""
    head_size = config["hidden_size"] // config["num_attention_heads"]
    yield "token_embd", checkpoint.read_weight("embed_tokens")
    yield "output_norm", checkpoint.read_weight("norm")
    for index in range(config["num_hidden_layers"]):
        weights = {
            gguf_name: checkpoint.read_weight(f"layers.{index}.{module_name}")
            for gguf_name, module_name in {
                "attn_norm": "input_layernorm",
                "attn_q": "self_attn.q_proj",
                "attn_k": "self_attn.k_proj",
                "attn_v": "self_attn.v_proj",
                "attn_output": "self_attn.o_proj",
                "ffn_norm": "post_attention_layernorm",
                "ffn_gate": "shared_mlp.input_linear",
                "ffn_down": "shared_mlp.output_linear",
            }.items()
        }
        # input_linear concatenates the gate projection and the up projection.
        weights["ffn_gate"], weights["ffn_up"] = np.vsplit(weights["ffn_gate"], 2)
        for name in ("attn_q", "attn_k"):
            weights[name] = interleave_rotary_rows(weights[name], head_size)
        for name, weight in weights.items():
            yield f"blk.{index}.{name}", weight


def add_hyperparameters(writer: gguf.GGUFWriter, config: dict) -> None:
    for add_value, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "shared_intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_embedding_scale, "embedding_multiplier"),
        (writer.add_attention_scale, "attention_multiplier"),
        (writer.add_residual_scale, "residual_multiplier"),
        (writer.add_logit_scale, "logits_scaling"),
        (writer.add_bos_token_id, "bos_token_id"),
        (writer.add_eos_token_id, "eos_token_id"),
        (writer.add_pad_token_id, "pad_token_id"),
    ):
        add_value(config[key])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)


def add_tokenizer(writer: gguf.GGUFWriter, model_directory: Path) -> None:
    tokenizer = json.loads((model_directory / "tokenizer.json").read_bytes())
    vocabulary = {
        token_id: (token, gguf.TokenType.NORMAL)
        for token, token_id in tokenizer["model"]["vocab"].items()
    }
    for token in tokenizer["added_tokens"]:
        token_type = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        vocabulary[token["id"]] = (token["content"], token_type)
    entries = [vocabulary[token_id] for token_id in range(len(vocabulary))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")  # llama.cpp's name for this pre-tokenizer pattern
    writer.add_token_list([token for token, _ in entries])
    writer.add_token_types([token_type for _, token_type in entries])
    writer.add_token_merges([f"{left} {right}" for left, right in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template((model_directory / "chat_template.jinja").read_text("utf-8"))


def convert_model(model_directory: Path, output_file: Path) -> None:
    config = json.loads((model_directory / "config.json").read_bytes())
    if set(config["layer_types"]) != {"attention"} or config["num_local_experts"]:
        sys.exit(f"{model_directory}: only attention layers without experts are supported")
    writer = gguf.GGUFWriter(output_file, "granite")
    add_hyperparameters(writer, config)
    add_tokenizer(writer, model_directory)
    for name, weight in iterate_tensors(Checkpoint(model_directory / "model.safetensors"), config):
        if weight.ndim == 1:
            writer.add_tensor(f"{name}.weight", weight)
        else:
            quantized = gguf.quantize(weight, QUANTIZATION)
            writer.add_tensor(f"{name}.weight", quantized, raw_dtype=QUANTIZATION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    convert_model(Path(sys.argv[1]), Path(sys.argv[2]))
