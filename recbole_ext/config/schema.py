"""The type of every setting. Defaults and descriptions are in `properties/`."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from recbole_ext.config.kinds import (
    COUNT,
    INTERVAL,
    NON_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    SEED,
    SHARE,
    TEXT,
    choice,
    integer,
    number,
    several,
    word_or,
)

RANK_METRICS = ("Recall", "MRR", "NDCG", "Hit", "Precision", "MAP", "GAUC")
# These need each case's top-k list, not only its target's rank.
LIST_METRICS = ("ItemCoverage", "AveragePopularity", "ShannonEntropy", "GiniIndex", "TailPercentage")
METRICS = RANK_METRICS + LIST_METRICS
MAX_K = 10_000


def _mode(value: Any) -> str:
    if not re.fullmatch(r"full|(uni|pop)[1-9]\d{0,3}", mode := str(value).lower()):
        raise ValueError("should be full, uniN or popN with N below 10,000, such as pop100")
    return mode


def _valid_metric(value: str) -> str:
    name, _, k = value.lower().partition("@")
    known = name in [metric.lower() for metric in METRICS]
    if not known or (k != "" if name == "gauc" else not (k.isdecimal() and 0 < int(k) <= MAX_K)):
        raise ValueError(f"should be a metric and a cut-off such as NDCG@10; the metrics are {', '.join(METRICS)}")
    return value if name == "gauc" else f"{value.partition('@')[0]}@{int(k)}"


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("should be an encoding such as utf-8, cp1252 or utf-16") from None
    return name


def _shares(values: list[Any]) -> list[float]:
    numbers = len(values) == 3 and all(type(value) in (int, float) and 0 <= value < 1e12 for value in values)
    if not numbers or not values[0]:
        raise ValueError("should be three shares, such as [0.8, 0.1, 0.1]")
    return values


def _shares_or_dates(values: list[Any]) -> list[Any]:
    if len(values) != 2:
        return _shares(values)
    try:
        valid, test = (moment.replace(tzinfo=moment.tzinfo or UTC) for moment in map(datetime.fromisoformat, values))
    except (TypeError, ValueError):
        raise ValueError("should be three shares, or two dates such as [2024-01-01, 2024-02-01]") from None
    if valid > test:
        raise ValueError("should have the start of validation first, then the start of test")
    return values


_MODE = Annotated[str, BeforeValidator(_mode)]
_SEPARATOR = Annotated[TEXT, AfterValidator(lambda text: text.replace("\\t", "\t"))]

# A dict is a group of settings, reached with dotted keys.
GENERAL: dict[str, Any] = {
    "model": TEXT,
    "dataset": TEXT,
    "seed": SEED,
    "device": choice("auto", "cpu", "cuda", "mps"),
    "use_gpu": bool,
    "reproducibility": bool,
    "show_progress": bool,
    "tensorboard": bool,
    "checkpoint_dir": TEXT,
    # Data
    "data_path": TEXT | None,
    "offline": bool,
    "encoding": Annotated[TEXT, AfterValidator(known_encoding)],
    "field_separator": _SEPARATOR | None,
    "seq_separator": _SEPARATOR,
    "USER_ID_FIELD": TEXT,
    "ITEM_ID_FIELD": TEXT,
    "TIME_FIELD": TEXT,
    "TITLE_FIELD": TEXT,
    "DOMAIN_FIELD": TEXT | None,
    "LIST_SUFFIX": TEXT,
    "text_fields": several(TEXT),
    "text_encoder": TEXT,
    "text_vectors": TEXT | None,
    "text_components": COUNT | None,
    "shuffle_text": bool,
    "randomise_times": bool,
    "time_scale": POSITIVE | None,
    "permute_domains": bool,
    "corrupt_domains": SHARE,
    "single_domain": TEXT | None,
    "holdout_items": PROBABILITY,
    "control_seed": SEED,
    "benchmark_filename": Annotated[list[TEXT], Field(min_length=2, max_length=3)] | None,
    "tie_order": choice("file", "shuffle", "recbole"),
    "tie_seed": SEED,
    "normalize_all": bool | None,
    "load_col": dict[TEXT, several(TEXT) | None] | None,  # type: ignore[misc]
    "rm_dup_inter": choice("first", "last") | None,
    "val_interval": dict[TEXT, TEXT | list[TEXT]] | None,
    "filter_inter_by_user_or_item": bool,
    "user_inter_num_interval": INTERVAL,
    "item_inter_num_interval": INTERVAL,
    "MAX_ITEM_LIST_LENGTH": integer(1, 100_000),
    # Training
    "epochs": COUNT,
    "train_batch_size": COUNT,
    "train_mode": choice("auto", "one_pass", "prefix"),
    "shuffle": bool,
    "learner": choice("adam", "adamw", "sgd", "adagrad", "rmsprop"),
    "learning_rate": POSITIVE,
    "weight_decay": NON_NEGATIVE,
    "weight_average": PROBABILITY,
    "clip_grad_norm": {"max_norm": POSITIVE | None, "norm_type": Annotated[float, AfterValidator(abs)]},
    "eval_step": integer(0),
    "stopping_step": integer(0),
    "precision": choice("float32", "bf16"),
    "refit": bool,
    # Evaluation
    "eval_args": {
        "split": {
            "LS": choice("valid_and_test", "valid_only", "test_only"),
            "RS": Annotated[list[Any], AfterValidator(_shares)],
            "TS": Annotated[list[Any], AfterValidator(_shares_or_dates)],
        },
        "group_by": choice("user", "none"),
        "order": choice("TO"),
        "mode": {"valid": _MODE, "test": _MODE},
    },
    "mask_seen": bool,
    "candidates": choice("domain", "all"),
    "sampler": choice("distinct", "recbole"),
    "eval_seed": SEED,
    "metrics": several(choice(*METRICS)),
    "topk": several(integer(1, MAX_K)),
    "valid_metric": Annotated[str, AfterValidator(_valid_metric)],
    "tail_ratio": POSITIVE,
    "metric_decimal_place": integer(1, 15),
    "eval_batch_size": COUNT,
}

# A model takes those of these that its property file names.
MODEL: dict[str, Any] = {
    "preset": choice("tuned", "best") | None,
    "hidden_size": COUNT,
    "inner_size": COUNT,
    "n_layers": COUNT,
    "num_layers": COUNT,
    "n_heads": COUNT,
    "dropout_prob": PROBABILITY,
    "hidden_dropout_prob": PROBABILITY,
    "attn_dropout_prob": PROBABILITY,
    "hidden_act": choice("gelu", "relu", "swish", "tanh", "sigmoid"),
    "layer_norm_eps": POSITIVE,
    "initializer_range": POSITIVE,
    "loss_type": choice("CE", "BPR"),
    "d_state": COUNT,
    "d_conv": COUNT,
    "expand": COUNT,
    "mamba_init": choice("recbole", "package"),
    "position_embedding": bool,
    "use_mamba": bool,
    "use_attention": bool,
    "causal_attention": bool,
    "output_gate": bool,
    "similarity": choice("paper", "code", "none"),
    "similarity_threshold": number(ge=-1, le=1),
    "similarity_scale": bool,
    "feed_forward": choice("experts", "dense", "none"),
    "n_experts": COUNT,
    "diversity_weight": NON_NEGATIVE,
    "embedding_size": COUNT,
    "embedding_noise": NON_NEGATIVE,
    "use_text": bool,
    "text_scale": POSITIVE,
    "text_learning_rate": POSITIVE | None,
    "id_dropout": PROBABILITY,
    "text_in_items": bool,
    "text_fusion": choice("output", "input", "none"),
    "text_gate": choice("scalar", "position", "fixed"),
    "filter_mode": choice("causal", "circular", "channel", "time", "none"),
    "filter_cutoff": number(ge=0, le=0.5),
    "time_periods": several(POSITIVE),
    "scan_norm": bool,
    "mask_ratio": number(gt=0, le=1),
    "ft_ratio": SHARE,
    "gate_dropout_prob": PROBABILITY,
    "unflipped_items": integer(0),
    "softmax_samples": word_or(COUNT, "a count", "auto", "full"),
    "block_cross_domain": bool,
    "backbone": choice("SASRec", "BERT4Rec"),
    "penalty": choice("domains", "random_pairs", "entropy"),
    "penalty_weight": word_or(NON_NEGATIVE, "a number of at least 0", "pareto", "mgda"),
    "penalty_warmup": integer(0),
    "preference_count": integer(1, 100),
    "preference_index": integer(0) | None,
    "pareto_item_table": bool,
    "pareto_rescale": bool,
    "bottleneck_tokens": COUNT,
    "bottleneck": choice("per_position", "per_sequence"),
    "bottleneck_mean": bool,
    "shared_layers": integer(0),
}

# Federated models take these too, or in place of the types above.
FEDERATED: dict[str, Any] = {
    "preset": choice("paper") | None,
    "rounds": COUNT,
    "client_fraction": number(gt=0, le=1),
    "client_dropout": PROBABILITY,
    "clients_at_once": COUNT,
    "engine": choice("local", "flower"),
    "flower_address": TEXT | None,
    "flower_sites": integer(1, 1000),
    "flower_timeout": POSITIVE,
    "flower_certificates": TEXT | None,
    "flower_insecure": bool,
    "laplace_noise": NON_NEGATIVE,
    "clip_update": POSITIVE | None,
    "noise_multiplier": NON_NEGATIVE,
    "privacy_delta": number(gt=0, lt=1),
    "LABEL_FIELD": TEXT,
    "threshold": Annotated[dict[TEXT, number()], Field(min_length=1, max_length=1)] | None,  # type: ignore[misc]
    "item_features": list[TEXT] | None,
    "user_features": list[TEXT] | None,
    "embed_item_id": bool,
    "max_feature_values": COUNT,
    "valid_metric": choice("AUC", "LogLoss"),
    "backbone": choice("SASRec", "HSTU", "LLaMA"),
    "ffn_size": COUNT | None,
    "past_labels": bool,
    "public_ffns": integer(0),
    "private_ffn": bool,
    "private_head": bool,
    "n_groups": integer(0),
    "routing": choice("gate", "straight_through", "random"),
    "balance_weight": NON_NEGATIVE,
    "balance_form": choice("paper", "code"),
    "federation": choice("federated", "local", "central"),
    "private_learning_rate": POSITIVE | None,
    "server_adam": bool,
    "gate_learning_rate": POSITIVE | None,
    "central_learning_rate": POSITIVE,
}
# Sensing models take these too, or in place of the types above.
SENSING: dict[str, Any] = {
    "valid_metric": choice("mean", "personalization", "generalization", "global"),
    "partition": choice("auto", "dirichlet"),
    "n_clients": integer(1, 100_000),
    "dirichlet_alpha": number(ge=1e-3),
    "min_client_samples": COUNT,
    "partition_seed": SEED,
    "test_share": number(gt=0, lt=1),
    "valid_share": PROBABILITY,
    **dict.fromkeys(("holdout_subjects", "holdout_positions", "holdout_devices"), several(TEXT) | None),
    "head_size": COUNT,
    "patch_size": integer(1, 4096) | None,
    "image_patches": COUNT,
    "drop_path": PROBABILITY,
    "local_epochs": COUNT,
    "pretrain_epochs": integer(0),
    "pretrain_dataset": TEXT | None,
    "pretrain_learning_rate": POSITIVE,
    "prototypes": integer(1, 65_536),
    "alp_beta": SHARE,
    "prototype_decay": SHARE,
    "matching": choice("sinkhorn", "cosine"),
    "sinkhorn_epsilon": number(ge=0.03),  # Below that, exp(-cost / epsilon) leaves float32's range.
    "sinkhorn_iterations": integer(1, 1000),
    "fused_sinkhorn": bool,
    "bank_update": choice("soft", "hard"),
    "use_glu": bool,
    "inference_bank": choice("local", "global"),
    "keep_local_bank": bool,
    "bank_merge": choice("kmeans", "average"),
    "proximal_weight": NON_NEGATIVE,
    "contrast_weight": NON_NEGATIVE,
    "temperature": POSITIVE,
    "prototype_weight": NON_NEGATIVE,
}
ALL_KEYS = frozenset({*GENERAL, *MODEL, *FEDERATED, *SENSING})
GENERAL_FOR_SENSING = frozenset(
    {"seed", "device", "use_gpu", "reproducibility", "show_progress", "checkpoint_dir", "data_path", "offline"}
    | {"eval_seed", "tensorboard"}
)
TEXT_KEYS = ("text_fields", "text_encoder", "text_vectors", "text_components", "shuffle_text")
# General settings that a federated model does not have.
NOT_FEDERATED = frozenset(
    {"epochs", "train_batch_size", "train_mode", "shuffle", "learner", "weight_decay", "clip_grad_norm", "refit"}
    | {"mask_seen", "candidates", "sampler", "metrics", "topk", "tail_ratio", "eval_batch_size", "single_domain"}
    | {
        "precision",
        "weight_average",
        "holdout_items",
        "permute_domains",
        "corrupt_domains",
        "randomise_times",
        "time_scale",
        *TEXT_KEYS,
    }
)
# These change no weight, so a finished run can be scored again with other values.
EVALUATION_KEYS = frozenset(
    {"eval_args.mode", "mask_seen", "sampler", "eval_seed", "metrics", "topk", "tail_ratio"}
    | {"metric_decimal_place", "eval_batch_size", "device", "embedding_noise", "candidates", "block_cross_domain"}
)
SENSING_EVALUATION_KEYS = frozenset({"matching", "inference_bank", "eval_seed", "metric_decimal_place", "device"})
# These change no epoch that is already trained.
RESUME_KEYS = frozenset({"epochs", "rounds", "stopping_step", "refit", "device", "show_progress", "offline"})
RESUME_KEYS |= {"flower_timeout", "flower_certificates", "tensorboard"}
