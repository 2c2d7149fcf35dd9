"""Builds a tiny random model of any type that transformers has."""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from quantd._samples import sample

WIDTH = 128
VOCABULARY = 320
EXPERTS = 4
_MOST_PARAMETERS = 30_000_000
# A type's main class is that of the first of these tasks that it has.
_TASKS = (
    "IMAGE_TEXT_TO_TEXT",
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "CAUSAL_LM",
    "CTC",
    "IMAGE_CLASSIFICATION",
)
# By a setting's whole name. Widths are multiples of 128, so that every scheme fits them.
_SIZES = {
    r"(\w+_)?(hidden_size|hidden_dim|d_model|embed_dim|embedding_size|embedding_dim)": WIDTH,
    r"n_embd|dim|emb_dim|d_embed|d_embedding|word_embed_proj_dim|projection_dim|lru_width": WIDTH,
    r"(moe|expert|shared\w*)_(intermediate|ffn_hidden)_size|(q|kv)_lora_rank": WIDTH,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|mlp_dim)(_mlp)?|n_inner|d_inner": 256,
    r"(\w+_)?(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads|query_groups)": 2,
    r"(linear_\w+_)?head_dim|(global|attention|swa)_head_dim|d_kv|d_head|kv_channels": 64,
    r"v_head_dim|qk_head_dim|linear_value_head_dim": 64,
    r"qk_nope_head_dim|qk_rope_head_dim|rotary_dim": 32,
    r"linear_num_\w+_heads": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|experts_per_token": 2,
    r"n_group|topk_group|first_k_dense_replace|n_groups": 1,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"max_position_embeddings|n_positions|max_source_positions|max_seq_len": 256,
    r"(mamba_)?chunk_size|(mamba_)?d_state|state_size|ssm_state_size": 16,
}
_DEPTH = r"(num_|n_)?(hidden_|encoder_|decoder_|text_|vision_)?layers?|depth"
_PER_LAYER = r"\w*layer_types|layers_block_type|no_rope_layers|attention_window|moe_layer_freq"
_PER_LAYER += "|activation_sparsity_pattern|num_attention_heads_per_layer"


def classes_of(model_type: str) -> list[Any]:
    """All that an Auto class builds for it, the main one first."""
    first = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS] + ["MODEL_MAPPING_NAMES"]
    tables = first + [name for name in dir(modeling_auto) if name.endswith("_MAPPING_NAMES")]
    names: dict[str, None] = {}
    for table in filter(lambda name: name.startswith("MODEL_"), tables):
        found = getattr(modeling_auto, table).get(model_type, ())
        names |= dict.fromkeys([found] if isinstance(found, str) else found)
    classes = [getattr(transformers, name, object) for name in names]
    return [one for one in classes if issubclass(one, transformers.PreTrainedModel)]


def model_types() -> list[str]:
    return sorted(configuration_auto.CONFIG_MAPPING_NAMES)


def default_config(model_type: str) -> Any:
    return transformers.AutoConfig.for_model(model_type)


def _shrunk(settings: dict[str, Any], narrow: bool) -> dict[str, Any]:
    kinds = [v for k, v in settings.items() if re.fullmatch(_PER_LAYER, k) and isinstance(v, list)]
    # Deep enough for a layer of each kind.
    depth = min(max([2, *(one.index(kind) + 1 for one in kinds for kind in one)]), 6)
    result = {}
    for name, value in settings.items():
        size = next((size for key, size in _SIZES.items() if re.fullmatch(key, name)), None)
        if name == "per_layer_config" and value:
            value = {key: _shrunk(one, narrow) for key, one in value.items() if int(key) < depth}
        elif name in ("out_features", "out_indices", "stage_names") and "depths" not in settings:
            continue
        elif name in ("mrope_section", "num_kv_shared_layers") and narrow:
            value = [12, 10, 10] if isinstance(value, list) else 0
        elif isinstance(value, dict):
            value = _shrunk(value, narrow)
        elif isinstance(value, list) and re.fullmatch(_PER_LAYER, name):
            value = value[:depth]
        elif isinstance(value, list) and name == "intermediate_size":
            value = [256] * depth
        elif isinstance(value, list) and name == "depths":
            value = [min(one, 1) if isinstance(one, int) else one for one in value]
        elif type(value) is int and re.fullmatch(_DEPTH, name):
            value = min(value, depth)
        elif type(value) is int and size is not None and (narrow or size in (VOCABULARY, EXPERTS)):
            value = value if value <= 1 or (name == "type_vocab_size") else size
        elif type(value) is int and re.search(r"(token_id|token_index|_index)$", name):
            value = value if value < VOCABULARY else 256 + value % (VOCABULARY - 256)
        elif isinstance(value, list) and name.endswith(("token_id", "suppress_tokens")):
            value = [one % VOCABULARY for one in value]
        elif name == "image_size" and isinstance(patch := settings.get("patch_size"), int):
            value = patch * 4 if "depths" not in settings and isinstance(value, int) else value
        result[name] = value
    return result


def _configs(config: Any) -> Iterator[Any]:
    # Through JSON, as a saved model's goes.
    settings = json.loads(json.dumps(config.to_dict(), default=str))
    narrow = _shrunk(settings, True)
    text = narrow.get("text_config") or narrow
    # Settings that follow from the others, in the families that have them.
    repairs: list[dict[str, Any]] = [
        {},
        {"head_dim": 32} if "qk_rope_head_dim" in text else {"head_dim": 64},
        {"num_heads": 4, "mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_ssm": 256},
        {"num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": EXPERTS},
        {"attn_layer_period": 2, "attn_layer_offset": 1},
        {"layer_types": ["full_attention", "conv"], "num_dense_layers": 1},
    ]
    for repair in repairs:
        if not repair or repair.keys() & text.keys():
            changed = copy.deepcopy(narrow)
            (changed.get("text_config") or changed).update(repair)
            yield changed
    yield _shrunk(settings, False)


def _randomize(model: Any) -> None:
    """Gives every layer a say in the output: many start at zero, or nearly."""
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and (parameter.std() < 1e-3 or not parameter.isfinite().all()):
            parameter.data.normal_(0, 0.02)
        elif name.endswith("bias") and not parameter.any():
            parameter.data.normal_(0, 0.01)


def build(model_type: str, **settings: Any) -> Any:
    """A model of its main class that runs, in f32. Raises ValueError if none was found."""
    failure: Exception | None = None
    try:
        main, config = classes_of(model_type)[0], default_config(model_type)
    except Exception as error:
        raise ValueError(f"{model_type} has no default model: {error}") from error
    for candidate in _configs(config):
        try:
            small = type(config).from_dict(candidate | settings)
            with torch.device("meta"):
                if (count := main(copy.deepcopy(small)).num_parameters()) > _MOST_PARAMETERS:
                    raise ValueError(f"it has {count} parameters")
            torch.manual_seed(0)
            model = main(small).float().eval()
            _randomize(model)
            if not all(one.isfinite().any() for one in sample(model)[1]):
                raise ValueError("its output is not finite")
            return model
        except Exception as error:
            failure = failure or error
    raise ValueError(f"found no tiny {model_type}: {failure}") from failure
