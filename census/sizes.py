"""The sizes of the tiny models."""

from typing import Any

VOCABULARY = 256
# Text is drawn from the ids between these two. Special tokens lie outside them.
FIRST_TEXT_TOKEN = 8
FIRST_SPECIAL_TOKEN = 200

# The names that configurations give to their number of layers.
DEPTHS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "layers", "depth", "num_blocks"),
    *("decoder_layers", "encoder_layers", "num_decoder_layers", "num_encoder_layers"),
)

_NAMES_BY_CEILING = {
    1: """first_k_dense_replace num_dense_layers n_group topk_group n_groups num_expert_group
        max_window_layers n_shared_experts num_shared_experts""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok
        num_experts_per_token moe_k moe_topk o_groups conf_num_hidden_layers resampler_depth
        num_global_layers zero_expert_num heads_per_ngram split_ngram_parts hc_sinkhorn_iters
        decoder_num_layers num_layers_per_stack""",
    4: """num_attention_heads num_heads n_head n_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads num_sliding_attention_heads num_attention_heads_per_layer
        num_kv_heads linear_num_heads linear_num_value_heads index_n_heads index_num_heads
        indexer_n_heads num_experts num_local_experts n_routed_experts moe_num_experts
        patch_size resampler_n_heads resampler_heads conf_num_attention_heads""",
    8: """mamba_n_heads mamba_num_heads rotary_dim mamba_dt_rank time_step_rank""",
    16: """head_dim swa_head_dim d_kv d_head dim_head kv_channels qk_nope_head_dim qk_rope_head_dim
        v_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head
        mamba_head_dim mamba_d_state state_size ssm_state_size chunk_size mamba_chunk_size
        sliding_window sliding_window_size attention_window_size window_size attention_chunk_size
        query_pre_attn_scalar resampler_head_dim resampler_dim_head num_position_embeddings""",
    32: """kv_lora_rank q_lora_rank o_lora_rank qk_head_dim index_head_dim indexer_head_dim
        hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank image_size base_channels
        codebook_size codebook_dim latent_channels output_channels position_embedding_size
        num_embeddings num_filters max_img_size downsample_channels downsample_hidden_size
        hidden_sizes nemo_conv_channels mel_vocab_size max_image_size subpatch_hidden_size""",
    64: """hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim lru_width
        word_embed_proj_dim out_hidden_size text_hidden_size vision_hidden_size projection_dim
        projector_hidden_size encoder_hidden_size decoder_hidden_size output_dim
        vision_output_dim projector_input_dim projector_output_dim projection_hidden_dim
        projection_hidden_size pooler_output_size merged_hidden_size backbone_hidden_size
        input_embedding_size output_embedding_size adapter_in_dim adapter_out_dim
        adapter_input_size patch_embed_hidden_size ple_embed_dim image_token_embed_dim
        moe_intermediate_size moe_hidden_size expert_ffn_hidden_size shared_expert_intermediate_size
        shared_experts_intermediate_size shared_intermediate_size share_expert_dim
        moe_shared_expert_intermediate_size router_hidden_size hidden_size_global
        block_multiple_of""",
    128: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff dff
        dim_ff d_inner mlp_dim feed_forward_size intermediate_size_mlp dense_intermediate_size
        first_dense_intermediate_size mlp_only_intermediate_size decoder_intermediate_size
        projection_intermediate_size alignment_intermediate_size mamba_d_ssm""",
    VOCABULARY: """vocab_size unpadded_vocab_size decoder_vocab_size vocab_size_per_layer_input
        vocab_offset ngram_vocab_size_base max_position_embeddings n_positions n_ctx max_seq_len
        original_max_position_embeddings max_source_positions max_target_positions
        pronunciation_vocab_size shape_vocab_size encoder_hash_byte_group_vocab""",
}
# A setting of any type is lowered to its ceiling. One that is unset or smaller stays as it is.
CEILINGS = {name: size for size, names in _NAMES_BY_CEILING.items() for name in names.split()}

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_HEAD = {"head_dim": 16}
_THREE_AXES = {"rope_parameters": {"mrope_section": [3, 3, 2]}}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL] * 2,
    "num_kv_shared_layers": 2,
}
_WIDE_GLOBAL_HEADS = {"per_layer_config": {1: {"head_dim": 32}, 2: {}, 3: {"head_dim": 32}}}
_SHARED_ATTENTION = {
    "num_hidden_layers": 3,
    "layers_block_type": ["hybrid", _LINEAR, "hybrid"],
    "attention_hidden_size": 128,
    "attention_head_dim": 32,
    "num_key_value_heads": 4,
}
_DECODER = {"is_decoder": True}
_NARROW = {"hidden_dim": 64}
_FEW_FILTERS = {"conv_dim": [8] * 7}
_CONFORMER = {"speech_encoder_layers": 2, "speech_encoder_intermediate_size": 128}
# As speech models, where some are of another kind too.
SPEECH_SIZES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("seamless_m4t", "seamless_m4t_v2"), _CONFORMER),
    "moonshine_streaming": {"num_key_value_heads": 4},
    "speech-encoder-decoder": {"encoder": _FEW_FILTERS, "decoder_start_token_id": 1},
    "speecht5": _FEW_FILTERS | {"vocab_size": VOCABULARY},
    "whisper": {"max_source_positions": 50},  # a second
}
_VISION_START = {"vision_start_token_id": 250}

# Laid over the shrunk settings of a type, also where it is a part of another. They fill in what the
# defaults leave unset, keep related sizes consistent, and switch on a family's unusual layers.
OWN_SIZES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"), _HEAD),
    **dict.fromkeys(("cosmos3_edge_text", "glm4v_text", "glm_ocr_text"), _THREE_AXES),
    **dict.fromkeys(("hy_v4_vl_text", "paddleocr_vl_text", "qwen2_vl_text"), _THREE_AXES),
    **dict.fromkeys(("qwen2_5_vl_text", "qwen2_5_omni_text"), _THREE_AXES),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), _SHARED_KV | _WIDE_GLOBAL_HEADS),
    **dict.fromkeys(("bert", "bert-generation", "big_bird", "camembert", "electra"), _DECODER),
    **dict.fromkeys(("data2vec-text", "ernie", "megatron-bert", "rembert", "roberta"), _DECODER),
    **dict.fromkeys(("roberta-prelayernorm", "roc_bert", "roformer", "xlm-roberta"), _DECODER),
    **dict.fromkeys(("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"), _VISION_START),
    **dict.fromkeys(("granite_speech_encoder", "granite_speech_plus_encoder"), _NARROW),
    "apertus1p5": {"image_token_offset": 192, "audio_token_offset": 224},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 250}},
    "cohere_asr_v2": {
        "alignment_head_config": {"word_timestamp_layer": 0, "word_boundary_layer": 1}
    },
    "cohere_compass_text": {
        "rope_parameters": {
            _FULL: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"num_experts_per_tok": 2, "mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "distilbert": {"dim": 64, "hidden_dim": 128},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"num_hidden_layers": 3, "layer_types": [_SLIDING, _FULL, _FULL]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {
        "head_dim": 32,
        "rope_parameters": {
            kind: {"partial_rotary_factor": 0.5} for kind in ("indexed_attention", _SLIDING)
        },
    },
    "emu3": {"vocabulary_map": {"<|extra_200|>": 250, "<image>": 251}},
    "ernie4_5_vl_moe_text": _THREE_AXES,
    "falcon_h1": {"mamba_d_head": 16},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": 128, "activation_sparsity_pattern": None},
    "glm4v_moe_text": {"rope_parameters": {"mrope_section": [2, 1, 1]}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "granitemoehybrid": {"layer_types": [_LINEAR, _FULL]},
    "hrm_text": {"num_hidden_layers": 16},
    "hunyuan_vl_text": _HEAD | {"rope_parameters": {"mrope_section": [2, 2, 2, 2]}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, "indexed_attention"] * 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
        "mlp_only_layers": [0],
        "index_num_heads": 2,
    },
    "lfm2": {"layer_types": ["conv", _FULL], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", _FULL]},
    "mamba2": {"num_heads": 8},
    "mistral4": {"head_dim": 32},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": _DECODER
    | {"axial_pos_embds": False, "attention_head_size": 16, "num_buckets": 4, "hash_seed": 0},
    "rwkv": {"attention_hidden_size": 64},
    "step3p5": {"sliding_window": 16},
    "wavtokenizer_encoder": {"codebook_dim": 64},
    "xlm": {"causal": True},
    "xlm-roberta-xl": _DECODER,
    "xmod": _DECODER | {"default_language": "en_XX"},
    "zamba": _SHARED_ATTENTION,
    "zamba2": _SHARED_ATTENTION | {"mamba_headdim": 16, "hybrid_layer_ids": [0, 2]},
}
